//! A bundle crosses an air gap.

use kimg_tests::project::Project;
use kimg_tests::registry::Registry;
use kimg_tests::server::{Reply, Server};
use kimg_tests::{assert_has, succeed};

use crate::registries::push_text;
use crate::sha256;

/// An empty folder of `nobody`'s, but for the bundle.
fn across_the_gap(from: &Project, bundle: &str) -> Project {
    let inside = Project::new("");
    inside.shell(&format!("rm recipe.toml; cp {:?} .; chown -R nobody .", from.path(bundle)));
    inside
}

#[test]
fn a_stranger_builds_the_same_bytes_from_a_bundle_alone() {
    let (registry, site) = (Registry::with_passwords(), Server::new(|_| Reply::whole("tool")));
    let [(base, _), (app, _)] = ["os", "app"].map(|name| push_text(&registry, name, name));
    let project = Project::with_shared_store("");
    project.write("common.toml", "name = 'common'\n[[step]]\nrun = 'echo once >> /stepped'");
    project.write("files/kept", "kept");
    project.write("files/private/key", "not for the bundle");
    project.shell("ln -s kept files/link; chmod +x files/kept; tar -czf files.tgz files/kept");
    project.write(
        "node/recipe.toml",
        format!(
            "name = 't'\nformats = ['rootfs', 'oci']\nbase = '{base}'\nimage = [{{ ref = '{app}' }}]
            extends = ['../common.toml', '../node/../common.toml', 'kimg:console-shell']
            remove = ['/srv/private', '/usr/lib/systemd/system/*']
            debian.packages = ['busybox-static']
            archive = [{{ source = {:?}, into = '/opt' }}]
            file = [
                {{ path = '/bin/sh', link = 'busybox' }},
                {{ path = '/usr/bin/kimg-firstboot', source = 'kimg:agent' }},
                {{ path = '/srv', source = '../files' }},
                {{ path = '/tool', url = '{}/tool', sha256 = '{}' }},
            ]",
            project.path("files.tgz"),
            site.url,
            sha256("tool"),
        ),
    );
    registry.admit(&project);
    project.run("lock node/recipe.toml --update");
    project.run("bundle node/recipe.toml -o first");
    project.run("build node/recipe.toml");
    drop(registry);
    project.shell(
        "touch files/kept; chmod g+w files/kept; mv node/recipe.lock .; cp recipe.lock node",
    );
    succeed(project.kimg("bundle -o ../second -j 1").current_dir(project.path("node")));
    project.shell(
        "cmp first second; tar -xOf first files.tar | tar -t; ! grep -q 'for the bundle' first",
    );

    let inside = across_the_gap(&project, "first");
    succeed(&mut inside.as_stranger("build --bundle first"));
    assert_eq!(inside.sums("out"), project.sums("out"));
    assert_eq!(inside.image_file("/stepped"), "once");
}

#[test]
fn a_bundle_serves_an_edited_recipe_and_names_what_it_lacks() {
    let site = Server::new(|request| Reply::whole(&*request.path));
    let entry = |path| {
        format!(
            "[[file]]\npath = '{path}'\nurl = '{}{path}'\nsha256 = '{}'\n",
            site.url,
            sha256(path)
        )
    };
    let project = Project::new(&format!("{}[[file]]\npath = '/a'\nsource = 'a'", entry("/one")));
    project.write("a", "a local file");
    assert_eq!(project.run("bundle"), "t.bundle");

    let inside = across_the_gap(&project, "t.bundle");
    inside.run("fetch --bundle t.bundle");
    inside.run("store gc");
    assert!(inside.path("store/v1/downloads").join(sha256("/one")).exists());
    inside.run("build recipe.toml --bundle t.bundle");
    assert_eq!(inside.image_file("/a"), "a local file");
    inside.shell("rm -r store");
    inside.set_recipe(&format!("{}[[file]]\npath = '/new'\ntext = ''", entry("/one")));
    inside.refuse("build recipe.toml --bundle t.bundle --locked", &["there is no lock"]);
    inside.run("build recipe.toml --bundle t.bundle");
    assert_has(&inside.shell("tar -tf out/t.rootfs.tar"), "new\none");
    inside.set_recipe(&entry("/two"));
    let url = |path| format!("{}{path}", site.url);
    inside.refuse("build recipe.toml --bundle t.bundle", &[&url("/two"), &sha256("/two")]);

    let download = format!("downloads/{}", sha256("/one"));
    for (damage, complaint) in [
        (
            &*format!("tar --delete -f bad {download}"),
            &*format!("{} (sha256 {})", url("/one"), sha256("/one")),
        ),
        ("sed -i 's/a local file/a focal file/' bad", "files.tar: it is damaged"),
        (r"sed -i 's|\x00/one\x00|\x00/won\x00|' bad", &format!("{download}: it is damaged")),
        ("truncate -s 3000 bad", "cut short"),
        ("sed -i 's/\"version\": 1/\"version\": 2/' bad", "of version 2; this kimg reads 1"),
        ("sed -i 's|\"a\": \".*\"|\"a\": \"////etc/passwd\"|' bad", "lacks ////etc/passwd"),
        ("echo text > bad", "it lacks bundle.json"),
    ] {
        inside.shell(&format!("rm -rf store; cp t.bundle bad; {damage}"));
        inside.refuse("build --bundle bad", &[complaint]);
    }
    assert_eq!(site.requests().len(), 1);
}
