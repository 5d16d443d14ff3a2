//! Clusters of several container nodes, and what befalls them. These tests need root.

mod control_planes;
mod etcd_nodes;
mod kube_router;
mod pods;
mod settings;
mod workers;

use std::fs;
use std::path::Path;

use kimg_tests::attempt;
use kimg_tests::node::Node;
use serde_json::{Value, json};

const IDENTITY: &str = "get namespace kube-system -o jsonpath={.metadata.uid}";

fn start(options: &str) -> Node {
    Node::container("kimg:lab", &options.split(' ').collect::<Vec<_>>())
}

/// With more lines for the cluster file, and user-data for every node.
fn start_with(recipe: impl AsRef<Path>, settings: &str, user_data: &str, options: &str) -> Node {
    let folder = tempfile::tempdir().unwrap();
    let settings = format!("name = 'test'\ncontrol_plane = ['192.0.2.1']\n{settings}");
    let mut options: Vec<_> = options.split(' ').map(String::from).collect();
    for (option, text) in [("cluster", &*settings), ("user-data", user_data)] {
        let file = folder.path().join(option);
        fs::write(&file, text).unwrap();
        options.push(format!("--{option}={}", file.display()));
    }
    Node::container(recipe, &options.iter().map(String::as_str).collect::<Vec<_>>())
}

fn ask(cluster: &Node, words: &str) -> String {
    cluster.eventually(|| attempt(&mut cluster.kubectl_command(words)))
}

/// Calls the members' API of the etcd at that node's `port`.
fn ask_etcd(
    cluster: &Node,
    node: &str,
    port: u16,
    verb: &str,
    request: &Value,
) -> Result<Value, String> {
    let pki = cluster.folder_of(node).join("state/changes/etc/kubernetes/pki/etcd");
    let mut curl = cluster.try_enter(node, "--net").unwrap();
    curl.current_dir(pki).args("curl -s --fail-with-body --noproxy * --cacert ca.crt".split(' '));
    curl.args(["--cert", "peer.crt", "--key", "peer.key", "--data", &request.to_string()]);
    curl.arg(format!("https://127.0.0.1:{port}/v3/cluster/member/{verb}"));
    Ok(serde_json::from_str(&attempt(&mut curl)?).unwrap())
}

fn assert_three_voters(cluster: &Node, node: &str, port: u16) {
    let list = ask_etcd(cluster, node, port, "list", &json!({})).unwrap();
    let members = list["members"].as_array().unwrap();
    assert!(members.len() == 3 && members.iter().all(|it| it["isLearner"].is_null()), "{list}");
}
