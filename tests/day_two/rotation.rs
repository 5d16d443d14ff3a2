//! Certificates that renew themselves, and keys that are replaced.

use std::fs;
use std::time::Duration;

use kimg_tests::node::Node;
use kimg_tests::{assert_has, attempt, succeed};

use crate::traffic::{during, while_writing};
use crate::{keep, secret};

#[test]
#[ignore = "slow: outlasts certificates"]
fn renewals_fail_no_request_and_a_node_returns_after_its_certificates_have_ended() {
    let cluster = Node::configured(
        "kimg:lab",
        "certificate_lifetime = '1m'",
        "",
        "--control-planes 3 --workers 1",
    );
    cluster.start_web();
    let starts = || cluster.shell("systemctl show -p MainPID etcd 'kube*'");
    let (before, serial) =
        (starts(), || cluster.shell("sha256sum </etc/kubernetes/pki/apiserver.crt"));
    let request = |number| {
        let create = attempt(&mut cluster.kubectl_command(&format!("create configmap c-{number}")));
        create.and(attempt(&mut cluster.kubectl_command("logs web"))).map(|_| serial())
    };
    let outcomes = during(request, || std::thread::sleep(Duration::from_secs(130)));
    let mut seen: Vec<_> = outcomes.into_iter().collect::<Result<_, _>>().unwrap();
    seen.dedup();
    assert!(seen.len() > 3 && starts() == before, "{} certificates", seen.len());
    for node in ["cp1", "cp2", "cp3"] {
        let complaints = "journalctl -o cat | grep -E 'certificate has expired|Unauthorized' || :";
        assert_eq!(cluster.shell_on(node, complaints), "");
    }

    let pki = cluster.folder_of("w1/state/var/lib/kubelet/pki");
    let ca = cluster.folder_of("cp1/state/changes/etc/kubernetes/pki").display().to_string();
    ["cp3", "w1"].into_iter().for_each(|node| cluster.cut_power(node));
    kimg_tests::shell(&pki, &format!(
        "for link in *-current.pem; do f=$(basename $(readlink $link))
            openssl req -new -key $f -subj /O=system:nodes/CN=system:node:w1 >request
            {{ openssl x509 -req -in request -CA {ca}/ca.crt -CAkey {ca}/ca.key -days 0 -extfile <(echo keyUsage=digitalSignature); openssl ec -in $f; }} >new; mv new $f
        done"
    ));
    std::thread::sleep(Duration::from_secs(61));
    ["cp3", "w1"].into_iter().for_each(|node| cluster.switch_on(node));
    cluster.await_health(3, 1);
}

#[test]
#[ignore = "slow: restarts three API servers five times"]
fn keys_are_replaced_under_a_writing_client() {
    let cluster =
        Node::configured("kimg:lab", "", "", "--control-planes 3 --workers 3 --off w2 --off w3");
    keep(&cluster, "old");
    let token = cluster.kubectl("create token default");
    let is_accepted = |token: &str| {
        let ask = format!(
            "kubectl -s https://127.0.0.1:6443 --certificate-authority /etc/kubernetes/pki/ca.crt --token {token} auth whoami"
        );
        attempt(cluster.enter("--all").args(["sh", "-c", &ask])).is_ok()
    };
    let key_in_etcd = || {
        let pki = cluster.folder_of("cp1/state/changes/etc/kubernetes/pki/etcd");
        let range = "curl -s --noproxy '*' --cacert ca.crt --cert peer.crt --key peer.key https://127.0.0.1:2379/v3/kv/range \
            -d '{\"key\":\"'$(printf /registry/secrets/default/old | base64)'\"}' | sed 's/.*\"value\":\"//; s/\".*//' | base64 -d | head -c 29";
        succeed(cluster.enter("--net").current_dir(pki).args(["sh", "-c", range]))
    };
    let first_key = key_in_etcd();
    while_writing(&cluster, || {
        cluster.operate("rotate encryption-key --yes").unwrap();
        cluster.operate("rotate service-account-key --yes").unwrap();
        let new_token = cluster.ask("create token default");
        assert!(is_accepted(&token) && is_accepted(&new_token));
        cluster.operate("rotate service-account-key --retire --yes").unwrap();
        assert!(!is_accepted(&token) && is_accepted(&new_token));
    });
    assert!(first_key.starts_with("k8s:enc:secretbox") && key_in_etcd() != first_key);
    assert_eq!(secret(&cluster, "old"), "plain-old");

    cluster.operate("rotate join-token --yes").unwrap();
    cluster.switch_on("w2");
    cluster.wipe("cp2");
    cluster.switch_on("cp2");
    cluster.await_health(3, 2);
    let read =
        "kubectl --kubeconfig /etc/kubernetes/admin.conf -s https://127.0.0.1:6443 get secret old";
    cluster.shell_on("cp2", read);

    // It joined with the first token, so it would be out of reach once that is retired.
    cluster.shell_on("w2", "systemctl stop kimg-firstboot");
    assert_has(&cluster.operate("rotate join-token --retire --yes").unwrap_err(), "held back: w2");
    cluster.shell_on("w2", "systemctl start kimg-firstboot");
    cluster.await_health(3, 2);
    cluster.operate("rotate join-token --retire --yes").unwrap();
    cluster.switch_on("w3");
    cluster.eventually(|| {
        let said = cluster.operate("status --node 10.0.2.20").unwrap_or_else(|said| said);
        said.contains("its join token is retired").then_some(()).ok_or(said)
    });
    cluster.eventually(|| {
        let said = cluster.shell_on("w3", "journalctl -u kimg-firstboot -o cat");
        said.contains("the API to accept the join token").then_some(()).ok_or(said)
    });
    cluster.cut_power("w3");
    fs::write(
        cluster.folder_of("w3/seed/user-data"),
        cluster.operate("user-data --role worker").unwrap(),
    )
    .unwrap();
    cluster.switch_on("w3");
    cluster.await_health(3, 3);
    let said = cluster.operator("defragment --yes").output().unwrap();
    assert_has(&String::from_utf8_lossy(&said.stderr), "cp3: from ");
}
