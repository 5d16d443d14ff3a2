//! The pod network `kube-router`.

use std::fs;

use kimg_tests::node::Node;
use kimg_tests::{assert_has, succeed};
use serde_json::{Value, json};

use crate::pods::{address, assert_reaches, assert_reaches_by_ipv6, call, serve_on};

const CONFLIST: &str = "/etc/cni/net.d/10-kuberouter.conflist";
const STALE: &str =
    "#cloud-config\nwrite_files: [{ path: /etc/cni/net.d/10-kimg-bridge.conflist }]";

/// Answers the health check, once it has the files that the real one reads as it starts.
const STAND_IN: &str = r#"
packages = ["busybox-static"]
entrypoint = ["/bin/busybox", "sh", "-ec", """
    cat $KUBE_ROUTER_CNI_CONF_FILE /var/lib/kube-router/kubeconfig; echo "$@"
    echo ok >/healthz; exec httpd -f -p 20244 -h /""", "kube-router"]
"#;

/// A control plane and a worker, from an image that has kube-router baked in.
fn start(image: &str, settings: &str) -> Node {
    let folder = tempfile::tempdir().unwrap();
    let recipe = folder.path().join("routed.toml");
    let head =
        "name = 'routed'\nextends = ['kimg:lab']\n[[image]]\nname = 'test.local/kube-router:1'";
    fs::write(&recipe, format!("{head}\n{image}")).unwrap();
    let cluster = Node::configured(recipe, settings, STALE, "--workers 1");
    ["cp1", "w1"].into_iter().for_each(|node| serve_on(&cluster, node));
    cluster
}

fn bridge_of(cluster: &Node, node: &str) -> Value {
    let conflist = cluster.shell_on(node, &format!("cat {CONFLIST}"));
    serde_json::from_str::<Value>(&conflist).unwrap()["plugins"][0].take()
}

fn assert_rendering_again_keeps_the_bridge(cluster: &Node) {
    let before = bridge_of(cluster, "w1");
    let subnet = cluster.ask("get node w1 -o jsonpath={.spec.podCIDR}");
    assert!(before["mtu"].is_u64() && before["ipam"]["ranges"][0][0]["subnet"] == *subnet);
    cluster.shell_on("w1", "systemctl restart kimg-firstboot");
    cluster.await_in_log("w1   kimg: ready: done", 2);
    assert_eq!(bridge_of(cluster, "w1"), before);
}

#[test]
fn a_real_api_server_and_real_plugins_accept_what_is_made_for_it() {
    let cluster = start(
        STAND_IN,
        "annotations.'kube-router.io/node.asn' = '64512'\nflags.kube-router.cluster-asn = 64512\n\
         pools.worker.annotations.'kube-router.io/peer.ips' = '192.0.2.8,192.0.2.9'",
    );
    let annotations = |node| {
        let [asn, peers] =
            ["node\\.asn", "peer\\.ips"].map(|key| format!("{{..kube-router\\.io/{key}}}"));
        cluster.ask(&format!("get node {node} -o jsonpath={asn};{peers}"))
    };
    assert_eq!(["cp1", "w1"].map(annotations), ["64512;", "64512;192.0.2.8,192.0.2.9"]);

    let pod = cluster.ask(
        "-n kube-system get pod -o name --field-selector spec.nodeName=w1 -l k8s-app=kube-router",
    );
    let seen = cluster.ask(&format!("-n kube-system logs {pod}"));
    for part in ["kube-bridge", "server: https://127.0.0.1:812", "--cluster-asn=64512"] {
        assert_has(&seen, part);
    }
    // Its kubeconfig, with the pod's own token in the place where the pod has it.
    cluster.shell_on(
        "w1",
        "token=$(dirname $(grep -l ^kube-system /var/lib/kubelet/pods/*/volumes/*/*/namespace |
            while read -r f; do test -d ${f%/volumes/*}/containers/kube-router && echo $f; done))
        sed \"s|/var/run/secrets/.*account|$token|\" /run/kimg/kube-router.conf >/tmp/config
        export KUBECONFIG=/tmp/config
        kubectl get -A namespaces,nodes,pods,services,endpointslices,networkpolicies
        if kubectl get -n kube-system secrets || kubectl get -n kube-system lease/kube-scheduler 2>&1 | grep -v Forbidden; then false; fi",
    );

    let subnet = cluster.ask("get node w1 -o jsonpath={.spec.podCIDR}");
    assert!(address(&cluster, "w1", 0).starts_with(subnet.trim_end_matches("0/24")));
    assert_eq!(cluster.shell_on("w1", "ls /etc/cni/net.d"), "10-kuberouter.conflist");
    assert_has(&cluster.shell_on("w1", "ip link show master kube-bridge"), "veth");
    cluster.shell_on("w1", &format!(r#"sed -i 's/"bridge":/"mtu": 1480, &/' {CONFLIST}"#));
    assert_rendering_again_keeps_the_bridge(&cluster);
}

#[test]
#[ignore = "needs kube-router's image: an archive that KIMG_TEST_KUBE_ROUTER names"]
fn the_real_kube_router_routes_pods_and_enforces_a_network_policy() {
    let archive = std::env::var("KIMG_TEST_KUBE_ROUTER").expect("KIMG_TEST_KUBE_ROUTER is set");
    // The nodes share a link, and the host's kernel need not have IPIP.
    let settings = "ipv6 = {}\nflags.kube-router.enable-overlay = false";
    let cluster = start(&format!("archive = {archive:?}"), settings);
    cluster.await_health(1, 1);
    assert_reaches(&cluster, "cp1", "w1");
    assert_reaches(&cluster, "w1", "cp1");
    assert_reaches_by_ipv6(&cluster, "w1", "cp1");
    assert_rendering_again_keeps_the_bridge(&cluster);

    let admit_only = |label: &str| {
        let pods = |label| json!({ "matchLabels": { "run": label } });
        let policy = json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": { "name": "guard" },
            "spec": { "podSelector": pods("on-w1"), "ingress": [{ "from": [{ "podSelector": pods(label) }] }] },
        });
        let file = cluster.folder_of("policy.json");
        fs::write(&file, policy.to_string()).unwrap();
        succeed(cluster.kubectl_command("apply -f").arg(file));
    };
    admit_only("nobody");
    let guarded = address(&cluster, "w1", 0);
    cluster.eventually(|| call(&cluster, "cp1", &guarded).err().ok_or("it is let in".into()));
    assert_reaches(&cluster, "w1", "cp1");
    admit_only("on-cp1");
    assert_reaches(&cluster, "cp1", "w1");
}
