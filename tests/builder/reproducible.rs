//! One lock gives one image, whoever builds it, wherever, and with whichever copy of kimg.

use std::fs;

use kimg_tests::project::Project;
use kimg_tests::{shell, succeed, target_folder, workspace};

const BUILD: &str = "build --locked --format raw,oci,rootfs";

fn lab() -> Project {
    let project = Project::with_shared_store(
        "extends = ['kimg:lab']\nfile = [{ path = '/srv', source = 'files' }]",
    );
    project.write("files/one", "1");
    project.write("files/folder/two", "2");
    project.run("lock");
    project.run(&format!("{BUILD} -j 3"));
    project
}

#[test]
fn a_stranger_builds_the_same_bytes_offline() {
    let (first, second) = (lab(), Project::new(""));
    let (from, store) = (first.folder(), target_folder().join("test-store"));
    second.shell(&format!(
        "umask 077; cp -r {from:?}/{{recipe.*,files}} .; mkdir -p store/v1/downloads
        grep ^sha256 recipe.lock | cut -d'\"' -f2 | xargs -I@ cp {store:?}/v1/downloads/@ store/v1/downloads
        chown -R nobody ."
    ));
    succeed(&mut second.as_stranger(&format!("{BUILD} --offline -j 1")));
    assert_eq!(second.sums("out"), first.sums("out"));
    assert_eq!(second.sums("out").lines().count(), 5);
}

#[test]
#[ignore = "compiles kimg again"]
fn kimg_compiled_in_another_folder_builds_the_same_bytes() {
    let project = lab();
    let copy = project.path("elsewhere");
    fs::create_dir(&copy).unwrap();
    shell(workspace(), &format!("git ls-files -z | xargs -0 cp --parents -t {copy:?}"));
    shell(&copy, "cargo build --quiet --release --locked --package kimg --target-dir target");
    let store = target_folder().join("test-store");
    project.shell(&format!("KIMG_STORE={store:?} elsewhere/target/release/kimg {BUILD} -o other"));
    assert_eq!(project.sums("other"), project.sums("out"));
}
