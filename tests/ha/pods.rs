//! Pods that tell whoever calls them the caller's address.

use kimg_tests::node::{BUSYBOX, Node};
use kimg_tests::{attempt, succeed};
use serde_json::json;

/// Starts a pod and a Service, both called after their node. Port 86 is for IPv6.
pub fn serve_on(cluster: &Node, node: &str) {
    let page = r#"printf '#!/bin/sh\necho\necho $REMOTE_ADDR\n' >/cgi-bin/who"#;
    let script = format!(
        "mkdir /cgi-bin; {page}; chmod +x /cgi-bin/who; \
         httpd -h / -p '[::]:86'; httpd -f -h / -p 0.0.0.0:80"
    );
    let place = json!({ "spec": { "nodeName": node } });
    let run = format!("run on-{node} --image={BUSYBOX} --port=80 --expose --overrides={place}");
    succeed(cluster.kubectl_command(&run).args(["--command", "--", "sh", "-c", &script]));
}

/// The pod's first address, or its second.
pub fn address(cluster: &Node, node: &str, index: usize) -> String {
    cluster.ask(&format!("wait --for=condition=Ready pod/on-{node}"));
    cluster.ask(&format!("get pod on-{node} -o jsonpath={{.status.podIPs[{index}].ip}}"))
}

pub fn call(cluster: &Node, from: &str, host: &str) -> Result<String, String> {
    let fetch = format!("exec on-{from} -- busybox timeout 3 wget -qO- http://{host}/cgi-bin/who");
    attempt(&mut cluster.kubectl_command(&fetch))
}

pub fn assert_reaches(cluster: &Node, from: &str, to: &str) {
    for host in [address(cluster, to, 0), format!("on-{to}")] {
        assert_eq!(cluster.eventually(|| call(cluster, from, &host)), address(cluster, from, 0));
    }
}

pub fn assert_reaches_by_ipv6(cluster: &Node, from: &str, to: &str) {
    let family = json!({ "spec": { "ipFamilies": ["IPv6"] } });
    cluster.kubectl(&format!("expose pod on-{to} --name=six --port=86 --overrides={family}"));
    let bracketed = |node| format!("[{}]", address(cluster, node, 1));
    for host in [bracketed(to), "six".into()] {
        let caller = cluster.eventually(|| call(cluster, from, &format!("{host}:86")));
        assert_eq!(caller, bracketed(from));
    }
}
