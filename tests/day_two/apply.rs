//! Changing the cluster file of a cluster that runs.

use std::fs;

use kimg_tests::node::Node;
use kimg_tests::project::Project;
use kimg_tests::{assert_has, attempt, succeed};

use crate::edit;

#[test]
#[ignore = "slow: rolls several changes through a cluster"]
fn a_change_rolls_through_and_a_bad_one_is_taken_back() {
    let pool = "pools.worker = { labels = { old = 'a', kept = 'a' }, taints = [{ key = 'old', effect = 'PreferNoSchedule' }] }";
    let cluster = Node::configured("kimg:lab", pool, "", "--workers 2 --off w2");
    let (operator, first) = (Project::new(""), fs::read_to_string(&cluster.cluster_file).unwrap());
    operator.shell("ssh-keygen -qt ed25519 -N '' -f key");
    edit(
        &cluster,
        &format!(
            "flags.kubelet.max-pods = 42\npools.worker.labels = {{ new = 'b', kept = 'b' }}
        registries.'docker.io'.mirrors = ['https://mirror.invalid']
        cloud_config = 'ssh_authorized_keys: [{}]'",
            operator.read("key.pub").trim()
        ),
    );
    assert_has(&cluster.operate("apply").unwrap_err(), "+ flags.kubelet.max-pods: \"42\"");
    let credential = operator.path("ci");
    succeed(cluster.operator("credential ci -o").arg(&credential));
    let as_ci = |words| {
        attempt(
            cluster
                .operator(words)
                .env("KIMG_CREDENTIAL", &credential)
                .env("KIMG_SECRETS_COMMAND", "false"),
        )
    };
    as_ci("apply --yes").unwrap();
    assert_has(&as_ci("logs cp1").unwrap(), "\"operator:ci\" asks this node to change settings");

    cluster.switch_on("w2");
    cluster.await_health(1, 2);
    for worker in ["w1", "w2"] {
        let shown = "-o jsonpath={.metadata.labels.old}{.metadata.labels.new}{.metadata.labels.kept}{.status.capacity.pods}{.spec.taints}";
        cluster.eventually(|| match cluster.kubectl(&format!("get node {worker} {shown}")) {
            shown if shown == "bb42" => Ok(()),
            shown => Err(shown),
        });
        assert_has(
            &cluster.shell_on(worker, "cat /etc/containerd/certs.d/docker.io/hosts.toml"),
            "mirror.invalid",
        );
    }

    let options = "-F /dev/null -i \"$(dirname \"$0\")/key\" -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null -oBatchMode=yes";
    operator.write("ssh", format!("#!/bin/sh\nexec /usr/bin/ssh {options} \"$@\""));
    operator.shell("chmod +x ssh");
    let through_bastion = || {
        let mut status = cluster.operator("status --bastion debian@10.0.2.16");
        status
            .env_remove("KIMG_SOCKS")
            .env("PATH", format!("{}:/usr/bin", operator.folder().display()));
        std::thread::scope(|scope| {
            scope.spawn(|| (cluster.join_switch(), attempt(&mut status)).1).join().unwrap()
        })
    };
    assert_has(&through_bastion().unwrap(), " w2 ");

    let second = fs::read_to_string(&cluster.cluster_file).unwrap();
    for (text, change, refusal) in [
        (&first, "audit = [{ level = 'None' }]", "is at revision 0, and the cluster at 1"),
        (&second, "pod_range = '10.1.0.0/16'", "pod_range cannot change"),
        (&second, "flags.kube-apiserver.no-such-flag = 1", "cp1 went back to its last settings"),
    ] {
        fs::write(&cluster.cluster_file, text).unwrap();
        edit(&cluster, change);
        assert_has(&cluster.operate("apply --yes").unwrap_err(), refusal);
        cluster.operate("status").unwrap();
    }

    fs::write(&cluster.cluster_file, second).unwrap();
    edit(&cluster, "cloud_config = 'runcmd: [echo]'");
    let said = cluster.operator("apply --yes").output().unwrap();
    assert_has(&String::from_utf8_lossy(&said.stderr), "replace stored user-data");
    assert_has(&through_bastion().unwrap_err(), "cannot log in");
}

#[test]
#[ignore = "slow: waits for a trial to run out"]
fn a_change_that_cuts_a_worker_off_is_taken_back() {
    let cluster = Node::configured("kimg:lab", "", "", "--workers 1");
    let nowhere = "printf 'clusters: [{name: a, cluster: {server: \"https://127.0.0.1:1\"}}]\ncontexts: [{name: a, context: {cluster: a}}]\ncurrent-context: a' >/etc/k";
    cluster.shell("ln -s kubernetes/kubelet.conf /etc/k");
    cluster.shell_on("w1", nowhere);
    edit(
        &cluster,
        "flags.kubelet = { kubeconfig = '/etc/k', rotate-certificates = false, bootstrap-kubeconfig = '' }",
    );
    let said = cluster.operate("apply --yes --revert-after 25s").unwrap_err();
    assert_has(
        &said,
        "w1 went back to its last settings: ready: waiting for the kubelet to reach the API",
    );
    assert_has(&cluster.operate("status").unwrap(), "it has revision 0 of the settings, not 1");
}
