//! What an operator does to a cluster that runs. These tests need root.

mod apply;
mod backups;
mod images;
mod machine;
mod members;
mod recovery;
mod rotation;
mod traffic;
mod upgrade;

use std::fs;

use kimg_tests::node::Node;

const ADDRESSES: [&str; 3] = ["10.0.2.15", "10.0.2.16", "10.0.2.17"];

/// Puts top-level keys into the run's cluster file, in the place of those that it has.
fn edit(cluster: &Node, keys: &str) {
    let mut settings: toml::Table =
        fs::read_to_string(&cluster.cluster_file).unwrap().parse().unwrap();
    settings.extend(keys.parse::<toml::Table>().unwrap());
    fs::write(&cluster.cluster_file, settings.to_string()).unwrap();
}

/// The value of a Secret that `keep` made.
fn secret(cluster: &Node, name: &str) -> String {
    cluster.ask(&format!("get secret {name} -o go-template={{{{.data.it|base64decode}}}}"))
}

fn keep(cluster: &Node, name: &str) {
    cluster.kubectl(&format!("create secret generic {name} --from-literal=it=plain-{name}"));
}
