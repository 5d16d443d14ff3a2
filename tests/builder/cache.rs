//! The cache never lies, and upkeep takes nothing that is needed.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};

use kimg_tests::assert_has;
use kimg_tests::project::Project;
use kimg_tests::server::{Reply, Server};

use crate::noise;

const FOLDER: &str = "[[file]]\npath = '/srv'\nsource = 'files'";

#[test]
fn an_edit_that_keeps_size_and_mtime_is_seen() {
    let project = Project::new(FOLDER);
    project.write("files/a", "old");
    project.build();
    assert_has(&project.progress("build"), "nothing has changed");
    project.shell(
        "touch -r files/a time; printf new | dd of=files/a conv=notrunc; touch -r time files/a",
    );
    project.build();
    assert_eq!(project.image_file("/srv/a"), "new");
    assert_eq!(project.sums("out"), project.clean_sums());
}

#[test]
fn a_tampered_output_fails_verify_and_is_written_again() {
    let project = Project::new(FOLDER);
    project.write("files/a", "a");
    project.build();
    assert_has(&project.run("verify"), "t.rootfs.tar: identical");
    project.shell(
        "cd out; touch -r t.rootfs.tar ../time
        printf x | dd of=t.rootfs.tar seek=2 conv=notrunc; touch -r ../time t.rootfs.tar",
    );
    project.refuse("verify", &["t.rootfs.tar: differs"]);
    project.build();
    assert_eq!(project.sums("out"), project.clean_sums());
}

#[test]
fn an_edit_in_a_large_folder_recompresses_little() {
    let project = Project::new(FOLDER);
    (0..60).for_each(|seed| project.write(&format!("files/{seed}"), noise(seed, 1 << 20)));
    let stored = || {
        project.build();
        project.shell("du -sm store/v1/packs | cut -f1").parse::<u32>().unwrap()
    };
    let before = stored();
    project.write("files/30", noise(99, 1 << 20));
    let growth = stored() - before;
    assert!((1..before / 3).contains(&growth), "{growth} MiB on top of {before}");
}

#[test]
fn dropping_a_removal_brings_the_contents_back() {
    let project = Project::new(&format!("remove = ['/srv/a']\n{FOLDER}"));
    project.write("files/a", "a");
    assert!(!project.build().contains_key("/srv/a"));
    project.set_recipe(FOLDER);
    project.build();
    assert_eq!(project.image_file("/srv/a"), "a");
}

#[test]
fn a_damaged_store_entry_is_never_used() {
    let server = Server::new(|_| Reply::whole(noise(3, 600_000)));
    let project = Project::new(&format!("[[file]]\npath = '/a'\nurl = '{}/a'", server.url));
    project.build();
    let good = project.sums("out");
    let damage = |shelf: &str, change: fn(&mut Vec<u8>)| {
        for entry in fs::read_dir(project.path("store/v1").join(shelf)).unwrap() {
            let path = entry.unwrap().path();
            let mut bytes = fs::read(&path).unwrap();
            change(&mut bytes);
            fs::write(path, bytes).unwrap();
        }
    };
    let changes: [fn(&mut Vec<u8>); _] = [
        |bytes| bytes[20] ^= 1,
        |bytes| *bytes.iter_mut().nth_back(50).unwrap() ^= 1,
        |bytes| bytes.truncate(bytes.len() / 2),
        Vec::clear,
    ];
    for change in changes {
        for shelves in [&["packs"][..], &["packs", "downloads", "notes"]] {
            project.shell("rm -r out");
            shelves.iter().for_each(|shelf| damage(shelf, change));
            project.build();
            assert_eq!(project.sums("out"), good);
        }
    }
    damage("downloads", changes[0]);
    project.refuse("store check", &["damaged: ", "/downloads/"]);
    project.run("store check");
}

#[test]
fn gc_keeps_what_a_lock_pins_and_takes_the_rest() {
    let server = Server::new(|request| Reply::whole(&*request.path));
    let recipe = |name| format!("[[file]]\npath = '/a'\nurl = '{}/{name}'", server.url);
    let project = Project::new(&recipe("old"));
    project.build();
    project.set_recipe(&recipe("new"));
    project.build();
    let counts = || project.shell("cd store/v1; echo $(ls downloads | wc -l) $(ls packs | wc -l)");
    project.run("store gc --dry-run");
    assert_eq!(counts(), "2 2");
    project.run("store gc");
    assert_eq!(counts(), "1 1");
    project.run("build --offline -o other");
    project.shell("truncate --size 0 store/v1/users/*");
    project.refuse("store gc", &["is damaged"]);
    project.refuse("store check", &["/users/"]);
    project.run("lock");
    project.shell("rm recipe.lock");
    project.run("store gc");
    assert_eq!(counts(), "0 0");
}

#[test]
fn a_folder_that_the_build_writes_to_is_refused() {
    Project::new("[[file]]\npath = '/srv'\nsource = '.'")
        .refuse("build", &["where this build writes"]);
}

#[test]
fn other_formats_stay_only_while_they_are_of_the_same_inputs() {
    let project = Project::new("");
    project.run("build --format oci");
    project.build();
    assert_has(&project.sums("out"), "t.oci.tar");
    project.set_recipe("file = [{ path = '/a', text = '' }]");
    assert_has(&project.progress("build"), "removed t.oci.tar");
    assert!(!project.path("out/t.oci.tar").exists() && !project.sums("out").contains("oci"));
    project.run("verify");
}

#[test]
fn what_a_url_held_long_ago_is_not_locked_anew() {
    let asked = AtomicUsize::new(0);
    let server =
        Server::new(move |_| Reply::whole(asked.fetch_add(1, Ordering::Relaxed).to_string()));
    let project = Project::new(&format!("[[file]]\npath = '/a'\nurl = '{}/a'", server.url));
    for (age, options, expected) in
        [("now", "", "0"), ("now", "", "0"), ("-2 hours", "--offline", "0"), ("-2 hours", "", "1")]
    {
        project.shell(&format!("rm -f recipe.lock; touch -c -d '{age}' store/v1/notes/*"));
        project.run(&format!("build {options}"));
        assert_eq!(project.image_file("/a"), expected);
    }
}
