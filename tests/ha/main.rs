//! Clusters of several container nodes, and what befalls them. These tests need root.

mod control_planes;
mod etcd_nodes;
mod kube_router;
mod pods;
mod settings;
mod workers;

use kimg_tests::attempt;
use kimg_tests::node::Node;
use serde_json::{Value, json};

const IDENTITY: &str = "get namespace kube-system -o jsonpath={.metadata.uid}";

fn start(options: &str) -> Node {
    Node::container("kimg:lab", &options.split(' ').collect::<Vec<_>>())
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
    // etcd never answers a request that it forwarded to a leader that has just died.
    curl.args(["--max-time", "10"]);
    curl.args(["--cert", "peer.crt", "--key", "peer.key", "--data", &request.to_string()]);
    curl.arg(format!("https://127.0.0.1:{port}/v3/cluster/member/{verb}"));
    Ok(serde_json::from_str(&attempt(&mut curl)?).unwrap())
}

fn assert_three_voters(cluster: &Node, node: &str, port: u16) {
    let list = ask_etcd(cluster, node, port, "list", &json!({})).unwrap();
    let members = list["members"].as_array().unwrap();
    assert!(members.len() == 3 && members.iter().all(|it| it["isLearner"].is_null()), "{list}");
}
