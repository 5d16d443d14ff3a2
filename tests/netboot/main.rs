//! `kimg serve`, in a network of the test's own that has no route out. These tests need root.

mod machines;
mod protocols;

use std::fs::File;
use std::time::Duration;

use kimg_tests::Running;
use kimg_tests::project::Project;
use nix::sched::{CloneFlags, unshare};

const SERVER: &str = "192.0.2.1";
const CLUSTER: &str = "name = 'rack'\ncontrol_plane = ['192.0.2.11']\n";

/// Builds the recipe, then moves the calling thread to a new network with the bridge `rack`.
fn site(recipe: &str, hosts: &str) -> Project {
    let project = Project::with_shared_store(recipe);
    project.write("cluster.toml", [CLUSTER, hosts].concat());
    project.run("cluster init cluster.toml");
    project.run("build --format pxe");
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    project.shell(&format!(
        "ip link set lo up; ip link add rack up type bridge; ip address add {SERVER}/24 dev rack"
    ));
    project
}

fn serve(project: &Project, interface_and_options: &str) -> Running {
    let mut serve =
        project.kimg(&format!("serve --cluster cluster.toml --interface {interface_and_options}"));
    let server = Running::start(serve.stderr(File::create(project.path("progress")).unwrap()));
    project.await_text("progress", "serving at", Duration::from_secs(120));
    server
}
