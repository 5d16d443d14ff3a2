//! One lock gives one image, whoever builds it, and wherever.

use kimg_tests::project::Project;
use kimg_tests::{succeed, target_folder};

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
