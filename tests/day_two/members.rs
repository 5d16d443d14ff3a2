//! Removing, resetting and replacing nodes.

use std::fs;

use kimg_tests::assert_has;
use kimg_tests::node::Node;
use serde_json::json;

use crate::{edit, keep, secret};

#[test]
#[ignore = "slow: six nodes"]
fn a_control_plane_moves_to_a_new_address_and_old_user_data_still_joins() {
    let cluster =
        Node::configured("kimg:lab", "", "", "--control-planes 3 --workers 3 --off w2 --off w3");
    keep(&cluster, "data");
    cluster.cut_power("cp1");
    assert_has(&cluster.operate("remove cp2 --yes").unwrap_err(), "etcd would have no quorum");

    edit(&cluster, "control_plane = ['10.0.2.20', '10.0.2.16', '10.0.2.17']");
    assert_has(&cluster.operate("apply --yes").unwrap_err(), "remove CLUSTER.toml cp1` first");
    cluster.operate("remove cp1 --yes").unwrap();
    cluster.operate("apply --yes").unwrap();
    // Its user-data does not list its own address.
    fs::copy(cluster.folder_of("cp1/seed/user-data"), cluster.folder_of("w3/seed/user-data"))
        .unwrap();
    ["w3", "w2"].into_iter().for_each(|node| cluster.switch_on(node));
    cluster.await_health(3, 2);
    assert!(!cluster.operate("status").unwrap().contains("note: "));
    assert_eq!(cluster.ask("get nodes -o jsonpath={..items..metadata.name}"), "cp2 cp3 w1 w2 w3");

    cluster.operate("remove cp2 --yes").unwrap();
    cluster.await_trouble("10.0.2.16", "removed: waiting for `kimg cluster reset`");
    assert_eq!(secret(&cluster, "data"), "plain-data");
    cluster.shell_on("w1", "touch /var/old /etc/old");
    let on_w1 = json!({ "key": "kubernetes.io/hostname", "operator": "In", "values": ["w1"] });
    let spec = json!({
        "accessModes": ["ReadWriteOnce"],
        "capacity": { "storage": "1Gi" },
        "local": { "path": "/var/old" },
        "claimRef": { "namespace": "shop", "name": "orders" },
        "nodeAffinity": { "required": { "nodeSelectorTerms": [{ "matchExpressions": [on_w1] }] } },
    });
    cluster.create(&json!({ "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": "a" }, "spec": spec }));
    assert_has(&cluster.operate("reset w1 --yes").unwrap_err(), "the volumes of shop/orders");
    for node in ["cp2", "w1 --lose-claims"] {
        cluster.operate(&format!("reset {node} --yes")).unwrap();
    }
    cluster.await_health(3, 2);
    assert_eq!(cluster.shell_on("w1", "find /var/old /etc/old 2>/dev/null || :"), "");
}
