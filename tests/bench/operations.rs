//! The commands of `kimg cluster`, on three control planes and two workers.

use std::fs;

use kimg_tests::node::Node;
use kimg_tests::project::Project;
use kimg_tests::succeed;

use crate::{heading, row, seconds};

const COMMANDS: [&str; 16] = [
    "init",
    "user-data --role control-plane",
    "kubeconfig",
    "credential ci -o ci.credential",
    "status",
    "logs w1 kubelet",
    "backup -o backup",
    "defragment --yes",
    "apply --yes",
    "rotate join-token --yes",
    "rotate service-account-key --yes",
    "rotate encryption-key --yes",
    "reboot --yes",
    "remove w2 --yes",
    "reset w1 --yes",
    "restore --snapshot backup --yes",
];

pub fn speed(project: &Project) {
    let cluster = Node::of_project(project, &["--control-planes", "3", "--workers", "2"]);
    heading(["`kimg cluster`", "Five nodes"]);
    for words in COMMANDS {
        if words.starts_with("apply") {
            let settings = fs::read_to_string(&cluster.cluster_file).unwrap();
            fs::write(&cluster.cluster_file, settings + "\n[flags.kubelet]\nv = 1\n").unwrap();
        }
        let took = seconds(|| succeed(cluster.operator(words).current_dir(project.folder())));
        let name = words.trim_end_matches(" --yes");
        row([&format!("`{name}`"), &format!("{took:.*} s", if took < 1.0 { 3 } else { 1 })]);
    }
}
