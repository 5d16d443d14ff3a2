//! Steps, run by the real busybox.

use kimg_tests::project::Project;
use kimg_tests::{assert_has, succeed};

fn with_step(run: &str) -> String {
    format!(
        "debian.packages = ['busybox-static', 'libcap2-bin']
        file = [
            {{ path = '/bin/sh', link = 'busybox' }},
            {{ path = '/srv/owned', text = 'old', owner = '7:8' }},
            {{ path = '/srv/gone/file', text = '' }},
        ]
        [[step]]\nname = 'one'\nrun = '''\n{run}\n'''"
    )
}

#[test]
fn a_step_changes_the_tree_the_same_way_for_anyone() {
    let project = Project::new(&with_step(
        "rm -r /srv/gone; echo new >> /srv/owned; mv /srv/owned /srv/moved; touch /tmp/scratch
        mkdir /srv/closed; echo $SOURCE_DATE_EPOCH $(id -u) $(hostname) > /srv/closed/facts
        ln /srv/closed/facts /srv/link; chmod 0 /srv/closed/facts /srv/closed
        cp /bin/busybox /srv/ping; setcap cap_net_raw+ep /srv/ping
        ls /sys /proc/sys/net/ipv4/conf > /srv/seen 2>&1 || true",
    ));
    let image = project.build();
    assert!(!image.contains_key("/srv/gone") && !image.contains_key("/tmp/scratch"));
    assert_eq!((&image["/srv/moved"]["uid"], &image["/srv/moved"]["gid"]), (&7.into(), &8.into()));
    assert_eq!(image["/srv/link"]["hard_link"], "/srv/closed/facts");
    assert_eq!(image["/srv/closed"]["mode"], "0000");
    assert_eq!(
        image["/srv/ping"]["xattrs"]["security.capability"],
        "0100000200200000000000000000000000000000"
    );
    assert_eq!(project.image_file("/srv/moved"), "oldnew");
    assert_eq!(project.image_file("/srv/closed/facts"), "315532800 0 kimg");
    assert_has(&project.image_file("/srv/seen"), "/sys: No such file");
    assert!(project.image_file("/srv/seen").ends_with("all\ndefault\nlo"));

    assert!(!project.progress("build --locked -o again").contains("running step"));
    let layer = project.shell("tail -n1 recipe.lock | cut -d'\"' -f2");
    project.shell(&format!("rm -r store/v1/packs store/v1/downloads/{layer}; chown -R nobody ."));
    succeed(&mut project.as_stranger("build --locked --offline -o other"));
    assert_eq!(project.sums("other"), project.sums("out"));
}

#[test]
fn a_step_that_fails_or_varies_is_refused() {
    let project = Project::new(&with_step("echo the cause >&2; false; true"));
    project.refuse("build", &["step one failed", "the cause", "recipe.toml:9:"]);

    project.set_recipe(&with_step("head -c 16 /dev/urandom > /random"));
    project.refuse("build --locked", &["the lock is stale: step one"]);
    project.run("lock");
    project.shell("rm store/v1/downloads/$(tail -n1 recipe.lock | cut -d'\"' -f2)");
    project.refuse("build", &["made other files than the lock pins", "--update one"]);
    project.run("lock --update one");
    project.run("build --locked");
}
