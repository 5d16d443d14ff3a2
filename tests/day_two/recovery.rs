//! Restoring a cluster that has lost its quorum, or everything.

use std::fs::{self, File};

use kimg_tests::node::Node;
use kimg_tests::project::Project;
use kimg_tests::{Running, assert_has, attempt, succeed};

use crate::{keep, secret};

const IDENTITY: &str = "get namespace kube-system -o jsonpath={.metadata.uid}";

fn back_up(cluster: &Node) -> String {
    let file = cluster.folder_of("backup").display().to_string();
    cluster.operate(&format!("backup -o {file}")).unwrap();
    file
}

#[test]
fn a_backup_from_before_a_rotation_restores_and_no_other_file_does() {
    let cluster = Node::configured("kimg:lab", "", "", "--workers 0");
    keep(&cluster, "before");
    cluster.kubectl("create configmap seen --from-literal=it=plain-text");
    let backup = back_up(&cluster);
    let bytes = fs::read(&backup).unwrap();
    assert!(
        ["plain-", "PRIVATE KEY", "/registry/"]
            .iter()
            .all(|it| !String::from_utf8_lossy(&bytes).contains(it))
    );
    cluster.operate("rotate encryption-key --yes").unwrap();
    keep(&cluster, "after");
    let name = cluster.operate("backup --list").unwrap();
    cluster.operate(&format!("backup --fetch {name} -o {backup}.fetched")).unwrap();
    assert!(fs::read(format!("{backup}.fetched")).unwrap() == bytes);

    let other = Project::new("");
    other.write("c.toml", fs::read(&cluster.cluster_file).unwrap());
    other.run("cluster init c.toml");
    let mut as_other = other.kimg(&format!("cluster restore c.toml --yes --snapshot {backup}"));
    assert_has(
        &attempt(as_other.env("KIMG_SOCKS", "127.0.0.1:1")).unwrap_err(),
        "another cluster's",
    );
    fs::write(format!("{backup}.cut"), &bytes[..bytes.len() - 99]).unwrap();
    assert_has(
        &cluster.operate(&format!("restore --yes --snapshot {backup}.cut")).unwrap_err(),
        "damaged",
    );
    assert_eq!(secret(&cluster, "after"), "plain-after");

    cluster.operate(&format!("restore --yes --snapshot {backup}")).unwrap();
    assert_eq!(secret(&cluster, "before"), "plain-before");
    assert!(!cluster.kubectl("get secrets").contains("after"));
    assert_has(&cluster.shell("ls /var/lib/etcd"), "member.before-");
}

#[test]
#[ignore = "slow: destroys two control planes, then three"]
fn one_command_recovers_from_a_survivor_and_then_from_nothing() {
    let cluster =
        Node::configured("kimg:lab", "events_etcd = true", "", "--control-planes 3 --workers 1");
    let identity = cluster.ask(IDENTITY);
    // The kubelet is a controller that watches: it runs a pod for as long as it believes in one.
    let start = |name: &str| {
        let run = format!(
            r#"run {name} --image=kimg.local/busybox:1 --overrides={{"spec":{{"nodeName":"w1","terminationGracePeriodSeconds":1}}}} -- sleep"#
        );
        succeed(cluster.kubectl_command(&run).arg(format!("{name}000")));
        cluster.ask(&format!("wait --for=condition=Ready pod/{name}"));
    };
    let await_pods = |expected: &str| {
        let list =
            "cat /proc/[0-9]*/cmdline 2>/dev/null | grep -zEx '[0-9]000' | sort -z | tr -d '\\0'";
        cluster.eventually(|| {
            Some(cluster.shell_on("w1", list))
                .filter(|it| it == expected)
                .ok_or(format!("not {expected}"))
        });
    };
    start("1");
    keep(&cluster, "old");
    let backup = back_up(&cluster);
    cluster.operate("rotate encryption-key --yes").unwrap();
    keep(&cluster, "new");

    ["cp1", "cp2"].into_iter().for_each(|node| cluster.cut_power(node));
    cluster.operate("restore --yes").unwrap();
    assert_eq!(
        (cluster.ask(IDENTITY), secret(&cluster, "new")),
        (identity.clone(), "plain-new".into())
    );
    assert_has(&cluster.operate("apply --yes").unwrap_err(), "held back: ");
    keep(&cluster, "newest");
    start("2");
    // Together they have a quorum of the old members.
    ["cp1", "cp2"].into_iter().for_each(|node| cluster.switch_on(node));
    let log = cluster.folder_of("reads");
    let read = "until kubectl --kubeconfig /etc/kubernetes/admin.conf -s https://127.0.0.1:6443 get secrets; do sleep 0.2; done";
    let mut reader =
        cluster.eventually(|| cluster.try_enter("cp1", "--all").ok_or("cp1 is off".into()));
    let mut reader = Running::start(
        reader
            .args(["sh", "-c", read])
            .stdout(File::create(&log).unwrap())
            .stderr(std::process::Stdio::null()),
    );
    cluster.await_health(3, 1);
    reader.0.wait().unwrap();
    assert_has(&fs::read_to_string(log).unwrap(), "newest");

    await_pods("10002000");
    ["cp1", "cp2", "cp3"].into_iter().for_each(|node| cluster.wipe(node));
    ["cp1", "cp2"].into_iter().for_each(|node| cluster.switch_on(node));
    crate::ADDRESSES[..2].iter().for_each(|at| cluster.await_trouble(at, "10.0.2.17 to answer"));
    assert_has(&cluster.operate("restore --yes").unwrap_err(), "give --snapshot");
    cluster.operate(&format!("restore --yes --snapshot {backup}")).unwrap();
    assert_eq!((cluster.ask(IDENTITY), secret(&cluster, "old")), (identity, "plain-old".into()));
    assert_eq!(cluster.kubectl("get secrets -o name"), "secret/old");
    await_pods("1000");
    cluster.switch_on("cp3");
    cluster.await_health(3, 1);
}

#[test]
#[ignore = "slow: five nodes"]
fn etcd_nodes_are_restored_under_their_control_planes() {
    let cluster = Node::configured("kimg:lab", "", "", "--control-planes 2 --etcd 3");
    keep(&cluster, "old");
    let backup = back_up(&cluster);
    keep(&cluster, "new");
    ["e1", "e2", "e3"].into_iter().for_each(|node| cluster.wipe(node));
    ["e1", "e2", "e3"].into_iter().for_each(|node| cluster.switch_on(node));
    ["10.0.2.17", "10.0.2.18", "10.0.2.19"]
        .iter()
        .for_each(|at| cluster.await_trouble(at, "recovery"));
    cluster.operate(&format!("restore --yes --snapshot {backup}")).unwrap();
    assert_eq!(cluster.ask("get secrets -o name"), "secret/old");
    cluster.await_health(3, 0);
    cluster.operate("reboot --yes --pool etcd").unwrap();
}
