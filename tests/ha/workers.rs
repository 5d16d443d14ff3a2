//! What a worker is given, and what it cannot get.

use kimg_tests::node::Node;
use kimg_tests::shell;
use serde_json::json;

use crate::start;

#[test]
fn a_worker_has_its_pool_and_no_identity_but_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let settings = "[pools.worker]\n\
                    labels.disk = 'ssd'\nkubelet.maxPods = 42\n\
                    taints = [{ key = 'own', value = 'ml', effect = 'NoSchedule' }]\n\
                    [pools.control-plane]\ntaints = [{ key = 'own', effect = 'PreferNoSchedule' }]";
    let cluster =
        Node::configured("kimg:lab", settings, "#cloud-config\npackages: [vim]", "--workers 1");
    let fields =
        r#"{.metadata.labels.disk},{.status.capacity.pods},{..taints[?(@.key=="own")].effect}"#;
    let pool_of = |node| cluster.kubectl(&format!("get node {node} -o jsonpath={fields}"));
    assert_eq!(["w1", "cp1"].map(pool_of), ["ssd,42,NoSchedule", ",110,PreferNoSchedule"]);

    let user_data = cluster.operate("user-data --role worker").unwrap();
    assert!(!user_data.contains("PRIVATE KEY") && !user_data.contains("encryption"));
    let keys = cluster
        .shell_on("w1", "grep -rlI 'PRIVATE KEY' /etc/kubernetes /var/lib/kimg /var/lib/kubelet");
    assert!(keys.lines().all(|path| path.starts_with("/var/lib/kubelet/pki/kubelet-")), "{keys}");
    let token = user_data.split_once("join_token: ").unwrap().1.lines().next().unwrap();
    let seen = cluster.shell_on("w1", "journalctl --all -o export; cat /proc/[0-9]*/cmdline || :");
    assert!(!(seen + &cluster.log()).contains(&token[7..]));

    // What becomes of a request that is made with the token alone.
    let request = |name: &str| {
        let new_key =
            "openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key";
        let subject = format!("-subj /O=system:nodes/CN=system:node:{name} | base64 -w0");
        let spec = json!({
            "request": shell(folder.path(), &format!("{new_key} {subject}")),
            "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
            "usages": ["digital signature", "client auth"],
        });
        let kind = ("certificates.k8s.io/v1", "CertificateSigningRequest");
        let csr = json!({ "apiVersion": kind.0, "kind": kind.1, "metadata": { "name": name }, "spec": spec });
        let kubectl = "kubectl --kubeconfig /etc/kubernetes/bootstrap-kubelet.conf";
        let refused = format!("if {kubectl} get nodes || {kubectl} get secrets -A; then false; fi");
        cluster.shell_on(
            "w1",
            &format!("echo '{csr}' | {kubectl} create --validate=false -f -; {refused}"),
        );
    };
    // Requests are judged in the order of their names, so the last one's outcome follows the others'.
    ["cp1", "w1", "w2"].into_iter().for_each(request);
    cluster.ask("wait --for=condition=Approved csr/w2");
    let outcome =
        |name| cluster.kubectl(&format!("get csr {name} -o jsonpath={{..conditions[*].type}}"));
    assert_eq!(["cp1", "w1"].map(outcome), ["Denied", ""]);

    cluster.cut_power("w1");
    cluster.await_trouble("10.0.2.16", "absent");
    cluster.switch_on("w1");
    cluster.await_health(1, 1);
    let status = cluster.eventually(|| cluster.operate("status"));
    assert!(status.lines().any(|it| it.starts_with("note: 10.0.2.16") && it.contains("packages")));
}

/// A container cannot set its clock, so the file is dated as a fast clock would have left it.
#[test]
#[ignore = "slow: the worker's name is free only once its Node is Unknown"]
fn a_worker_replaces_certificates_from_the_future() {
    let cluster = start("--workers 1");
    let file = "/var/lib/kubelet/pki/kubelet-client-current.pem";
    let read = || cluster.shell_on("w1", &format!("cat {file} || :"));
    let before = read();
    cluster.shell_on("w1", &format!("touch -d '10 hours' {file}"));
    let is_new = |pem: String| !pem.is_empty() && pem != before;
    cluster.eventually(|| is_new(read()).then_some(()).ok_or("it has no new one".into()));
    cluster.await_health(1, 1);
}
