//! A full disk and sudden death leave the store and earlier outputs whole.

use std::process::Stdio;
use std::time::Instant;

use kimg_tests::project::Project;
use kimg_tests::server::{Reply, Server};

use crate::{Mount, noise, sha256};

#[test]
fn a_full_disk_loses_nothing() {
    for full in ["out", "store"] {
        let project = Project::new("[[file]]\npath = '/a'\nsource = 'a'");
        let _small =
            Mount::new(&["-t", "tmpfs", "-o", "size=2m"], "none".as_ref(), project.path(full));
        project.write("a", "small");
        project.build();
        let earlier = project.sums("out");

        project.write("a", noise(4, 4 << 20));
        project
            .refuse("build", &["No space left on device", &format!("/{full}/"), "free some space"]);
        assert_eq!(project.sums("out"), earlier);
        assert_eq!(project.shell("find out store/v1/scratch -name '.*'"), "");
        project.run("store check");
    }
}

#[test]
fn a_build_can_be_killed_at_any_point() {
    const KILLS: u32 = 40;
    let file = noise(5, 8 << 20);
    let pin = sha256(&file);
    let server = Server::new(move |request| Reply::ranged(&file, request));
    let project = Project::new("");
    project.run("build --format rootfs,oci -o earlier");
    project.set_recipe(&format!(
        "[[file]]\npath = '/a'\nurl = '{}/a'\nsha256 = '{pin}'\n[[archive]]\nsource = 'b.tgz'",
        server.url
    ));
    project.shell("seq 1000000 > b; tar -czf b.tgz b");
    let began = Instant::now();
    project.run("build --format rootfs,oci -o clean");
    let (duration, clean) = (began.elapsed(), project.sums("clean"));

    for kill in 0..KILLS {
        project.shell("rm -rf store out recipe.lock; cp -r earlier out");
        let mut build = project.kimg("build --format rootfs,oci");
        let mut build = build.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(duration * kill / KILLS);
        build.kill().unwrap();
        build.wait().unwrap();

        project.shell(
            "cd out; for it in *; do cmp -s $it ../earlier/$it || cmp $it ../clean/$it; done",
        );
        project.run("store check");
        project.run("build --format rootfs,oci");
        assert_eq!(project.sums("out"), clean);
        assert_eq!(project.shell("ls -A out"), project.shell("ls -A clean"));
    }
}
