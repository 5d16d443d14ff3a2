//! Locking and fetching URLs, from a server that counts requests and fails on purpose.

use std::process::Stdio;
use std::time::Duration;

use kimg_tests::assert_has;
use kimg_tests::project::Project;
use kimg_tests::server::{Reply, Server};

use crate::{noise, sha256};

fn file_from(server: &Server, more: &str) -> String {
    format!("[[file]]\npath = '/tool'\nurl = '{}/tool'\n{more}", server.url)
}

#[test]
fn concurrent_builds_of_several_recipes_download_once() {
    for pin in [String::new(), format!("sha256 = '{}'", sha256("tool"))] {
        let server = Server::new(|_| {
            std::thread::sleep(Duration::from_millis(300));
            Reply::whole("tool")
        });
        let project = Project::new(&file_from(&server, &pin));
        let builds = [1, 2, 3, 4].map(|number| {
            project.write(&format!("{number}.toml"), project.read("recipe.toml"));
            let mut build = project.kimg(&format!("build {number}.toml -o {number}"));
            build.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
        });
        assert!(builds.into_iter().all(|mut build| build.wait().unwrap().success()));
        project.build();
        assert_eq!((project.image_file("/tool").as_str(), server.requests().len()), ("tool", 1));
    }
}

#[test]
fn downloads_run_side_by_side() {
    let everyone = std::sync::Barrier::new(4);
    // Had one to wait for another's end, it would time out and ask again.
    let server = Server::new(move |request| {
        if request.number < 4 {
            everyone.wait();
        }
        Reply::whole(&*request.path)
    });
    let entry = |name| format!("[[file]]\npath = '/{name}'\nurl = '{}/{name}'\n", server.url);
    Project::new(&["a", "b", "c", "d"].map(entry).concat()).build();
    assert_eq!(server.requests().len(), 4);
}

#[test]
fn a_download_survives_errors_and_resumes_after_cuts() {
    let file = noise(1, 900_000);
    let pin = format!("sha256 = '{}'", sha256(&file));
    let server = Server::new(move |request| match request.number {
        0 => Reply::status(503),
        1 | 2 => Reply { cut_at: Some(300_000), ..Reply::ranged(&file, request) },
        _ => Reply::ranged(&file, request),
    });
    Project::new(&file_from(&server, &pin)).build();
    let starts: Vec<_> = server.requests().iter().map(|request| request.range_start).collect();
    assert_eq!(starts, [None, None, Some(300_000), Some(600_000)]);
}

#[test]
fn the_next_command_resumes_even_if_the_server_ignores_ranges() {
    let file = noise(2, 100_000);
    let pin = format!("sha256 = '{}'", sha256(&file));
    let server = Server::new(move |request| match request.number {
        0 => Reply { cut_at: Some(1000), ..Reply::whole(&*file) },
        1 => Reply::status(404),
        _ => Reply::whole(&*file),
    });
    let project = Project::new(&file_from(&server, &pin));
    project.refuse("fetch", &["404 Not Found", "recipe.toml:3:"]);
    project.build();
    assert_eq!(server.requests()[2].range_start, Some(1000));
}

#[test]
fn wrong_bytes_never_enter_the_store() {
    let server = Server::new(|_| Reply::whole("evil"));
    let project = Project::new(&file_from(&server, &format!("sha256 = '{}'", sha256("good"))));
    project.refuse("build", &["wrong hash", &sha256("good"), &sha256("evil"), "recipe.toml:3:"]);
    assert_eq!(project.shell("find store/v1/downloads store/v1/partial -type f"), "");
}

#[test]
fn a_checksum_list_pins_the_hash() {
    let server = Server::new(|request| match &*request.path {
        "/SUMS" => Reply::whole(format!("{}  other\n{}  tool\n", sha256(""), sha256("tool"))),
        _ => Reply::whole("tool"),
    });
    let project = Project::new(&file_from(&server, &format!("checksums = '{}/SUMS'", server.url)));
    project.run("lock");
    assert_has(&project.read("recipe.lock"), &sha256("tool"));
    assert_eq!(server.requests().len(), 1);
}

#[test]
fn a_pin_moves_only_when_told_to() {
    let server = Server::new(|request| Reply::whole(format!("version {}", request.number)));
    let project = Project::new(&file_from(&server, ""));
    project.build();
    project.write("old.lock", project.read("recipe.lock"));
    project.run("lock");
    assert_eq!(project.read("recipe.lock"), project.read("old.lock"));

    project.refuse("lock --update tol", &["did you mean `tool`?"]);
    let moved = format!("{} → {}", &sha256("version 0")[..12], &sha256("version 1")[..12]);
    assert_has(&project.progress("lock --update tool"), &moved);
    assert_has(&project.run("diff old.lock recipe.lock"), &moved);
    project.build();
    assert_eq!(project.image_file("/tool"), "version 1");
}

#[test]
fn locked_and_offline_builds_say_what_they_lack() {
    let server = Server::new(|_| Reply::whole("tool"));
    let project = Project::new("");
    project.refuse("build --locked", &["there is no lock at recipe.lock"]);
    project.run("lock");
    let lock = project.read("recipe.lock");
    project.set_recipe(&file_from(&server, &format!("sha256 = '{}'", sha256("tool"))));
    project.refuse("build --locked", &["the lock is stale", "recipe.toml:3:", "run `kimg lock`"]);
    assert_eq!(project.read("recipe.lock"), lock);

    project.refuse("build --offline", &[&server.url, &sha256("tool"), "kimg fetch"]);
    assert!(server.requests().is_empty());
    project.set_recipe("");
    project.refuse("build --locked", &["the lock is stale"]);
    project.write("recipe.lock", "version = 2\n[novelty]");
    project.refuse("build", &["of version 2; this kimg reads 1"]);
}

#[test]
fn a_new_version_under_the_old_hash_is_noticed() {
    let server = Server::new(|request| Reply::whole(&*request.path));
    let recipe = |version| {
        format!(
            "[[file]]\npath = '/a'\nurl = '{}/{version}?token=t'\nsha256 = '{}'",
            server.url,
            sha256("/1?token=t")
        )
    };
    let project = Project::new(&recipe(1));
    project.build();
    assert_eq!(project.shell("grep -rl token= out --exclude '*.tar' || true"), "");
    project.set_recipe(&recipe(2));
    project.refuse("build", &["wrong hash"]);
}
