//! Archives made by the real tools, and ones that no honest tool makes.

use kimg_tests::project::Project;
use tar::EntryType::{self, Link, Regular, Symlink};

#[test]
fn every_kind_of_archive_gives_the_same_tree() {
    let project = Project::new("");
    project.shell(
        "umask 022; mkdir -p v1/bin v1/doc; seq 200000 > v1/bin/tool; chmod 755 v1/bin/tool
        ln -s tool v1/bin/alias; touch v1/doc/manual
        for kind in tar tar.gz tar.xz tar.zst tar.bz2; do tar --owner=1001 -acf a.$kind v1; done
        zip -qry a.zip v1",
    );
    let sums = ["tar", "tar.gz", "tar.xz", "tar.zst", "tar.bz2", "zip"].map(|kind| {
        project.set_recipe(&format!(
            "[[archive]]\nsource = 'a.{kind}'\ninto = '/opt'\nstrip = 1\ninclude = ['bin']"
        ));
        let image = project.build();
        assert_eq!(image.keys().collect::<Vec<_>>(), ["/", "/opt", "/opt/bin", "/opt/bin/alias", "/opt/bin/tool"]);
        assert_eq!((&image["/opt/bin/tool"]["mode"], &image["/opt/bin/tool"]["uid"]), (&"0755".into(), &0.into()));
        project.shell("tar -xOf out/t.rootfs.tar opt/bin/tool | cmp - v1/bin/tool; sha256sum out/t.rootfs.tar")
    });
    assert!(sums.iter().all(|sum| *sum == sums[0]), "{sums:#?}");
}

#[test]
fn a_hard_link_outlives_its_removed_target() {
    let project = Project::new("remove = ['/a']\n[[archive]]\nsource = 'a.tar'");
    project.shell("echo kept > a; ln a b; tar -cf a.tar a b");
    assert!(!project.build().contains_key("/a"));
    assert_eq!(project.image_file("/b"), "kept");
}

#[test]
fn a_program_does_not_become_set_uid_root_by_losing_its_owner() {
    let project = Project::new("[[archive]]\nsource = 'a.tar'");
    project.shell("touch a; tar --owner=me:1001 --mode=4755 -cf a.tar a");
    assert_eq!(project.build()["/a"]["mode"], "0755");
}

fn tar_of(members: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (kind, name, target) in members {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(*kind);
        header.set_mode(0o644);
        header.set_size(0);
        header.set_cksum();
        archive.append(&header, std::io::empty()).unwrap();
    }
    archive.into_inner().unwrap()
}

#[test]
fn entries_cannot_escape() {
    let project = Project::new("[[archive]]\nsource = 'a.tar'\ninto = '/opt'");
    project.write("a.tar", tar_of(&[(Regular, "fine", "")]));
    project.build();
    let earlier = project.sums("out");
    for (members, cause) in [
        (&[(Regular, "../etc/passwd", "")][..], "`../etc/passwd` leaves its folder"),
        (&[(Link, "a", "../etc/shadow")], "`../etc/shadow` leaves its folder"),
        (&[(Link, "a", "/etc/shadow")], "`etc/shadow`, which is not in it"),
        (&[(Symlink, "a", "/etc"), (Regular, "a/passwd", "")], "through the link /opt/a"),
        (
            &[(Symlink, "a", ".."), (Link, "b", "a"), (Regular, "b/c", "")],
            "through the link /opt/b",
        ),
    ] {
        project.write("a.tar", tar_of(members));
        project.refuse("build", &[cause, "recipe.toml:3:"]);
    }
    assert_eq!(project.sums("out"), earlier);
    project.run("store check");
}

#[test]
fn entries_cannot_escape_by_a_detour() {
    let project = Project::new("[[archive]]\nsource = 'a.tar'\ninto = '/opt'\nstrip = 1");
    project.write("a.tar", tar_of(&[(Symlink, "one/a", "/etc"), (Regular, "two/a/passwd", "")]));
    project.refuse("build", &["through the link"]);

    project.write("parent.toml", "file = [{ path = '/opt/current', link = 'real' }]");
    project
        .set_recipe("extends = ['parent.toml']\narchive = [{ source = 'a.tar', into = '/opt' }]");
    project.write("a.tar", tar_of(&[(Symlink, "real", "/etc"), (Regular, "current/passwd", "")]));
    project.refuse("build", &["through the link /opt/real"]);
}

#[test]
fn a_broken_archive_or_an_empty_selection_is_refused() {
    let project = Project::new("");
    project.shell(
        "seq 100000 > tool; tar -cf a.tar tool; gzip -k a.tar; echo '<html>' > page
        head -c 9000 a.tar > cut.tar; tar -cf two.tar page tool; head -c 1024 two.tar > one.tar
        head -c -4 a.tar.gz > cut.tar.gz",
    );
    for (entry, cause) in [
        ("source = 'cut.tar'", "cut.tar"),
        ("source = 'cut.tar.gz'", "cut.tar.gz"),
        ("source = 'one.tar'", "cut short"),
        ("source = 'page'", "neither a zip nor a tar"),
        ("source = 'a.tar'\nstrip = 1", "nothing is left"),
        ("source = 'a.tar'\ninclude = ['tol']", "did you mean `tool`?"),
    ] {
        project.set_recipe(&format!("[[archive]]\n{entry}"));
        project.refuse("build", &[cause, "recipe.toml:"]);
    }
}

#[test]
fn strip_counts_a_leading_dot_and_a_partly_taken_folder_keeps_its_mode() {
    let project =
        Project::new("[[archive]]\nsource = 'a.tar'\nstrip = 1\ninclude = ['tool', 'own/kept']");
    project.shell(
        "mkdir -p a/own; chmod 700 a/own; touch a/tool a/own/{kept,other}; tar -C a -cf a.tar .",
    );
    let image = project.build();
    assert_eq!(image.keys().collect::<Vec<_>>(), ["/", "/own", "/own/kept", "/tool"]);
    assert_eq!(image["/own"]["mode"], "0700");
}
