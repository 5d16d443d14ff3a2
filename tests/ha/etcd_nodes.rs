//! etcd on machines of its own, known by name, with a second cluster for events.

use kimg_tests::node::Node;
use kimg_tests::{assert_has, shell};

use crate::{IDENTITY, assert_three_voters};

const ETCD_NODES: [&str; 3] = ["e1", "e2", "e3"];
const LEARN_NAMES: &str = "for n in 1 2 3; do echo 10.0.2.1$((5 + n)) e$n.test; done >>/etc/hosts";

#[test]
#[ignore = "slow: waits for names to resolve, and for a member to heal"]
fn etcd_nodes_found_by_names_that_resolve_late_and_heal() {
    let options = "--etcd 3 --off cp1 --off e1 --off e2 --off e3";
    let cluster = Node::configured("kimg:lab", "events_etcd = true", "", options);
    let by_name = "for n in 1 2 3; do sed -i s/10.0.2.1$((5 + n))/e$n.test/ */seed/user-data; done";
    shell(&cluster.folder_of(""), by_name);
    let everyone = ["cp1", "e1", "e2", "e3"];
    everyone.into_iter().for_each(|node| cluster.switch_on(node));
    cluster.await_trouble("10.0.2.15", "etcd to be up on any of e1.test, e2.test, e3.test");
    cluster.await_in_log("kimg: network: started", 4);
    everyone.into_iter().for_each(|node| drop(cluster.shell_on(node, LEARN_NAMES)));
    cluster.await_health(3, 0);
    let identity = cluster.ask(IDENTITY);

    let holders =
        "cd /var/lib; grep -al /registry/events/default/ etcd*/member/wal/*.wal | cut -d/ -f1";
    cluster.ask("get events -o jsonpath={.items[0].reason}");
    assert_eq!(cluster.shell_on("e1", holders), "etcd-events");
    assert_eq!(cluster.shell_on("cp1", "find /var/lib/etcd* -type f"), "");
    let user_data = cluster.operate("user-data --role etcd").unwrap();
    assert!(user_data.matches("BEGIN PRIVATE").count() == 2 && !user_data.contains("encryption"));
    assert_has(&cluster.operate("logs e1 etcd-events -n 10000").unwrap(), "ready to serve");

    let bring_back = |node| {
        cluster.switch_on(node);
        cluster.shell_on(node, LEARN_NAMES);
    };
    cluster.wipe("e2");
    assert_eq!(cluster.ask(IDENTITY), identity);
    bring_back("e2");
    cluster.await_health(3, 0);
    [2379, 2383].into_iter().for_each(|port| assert_three_voters(&cluster, "e2", port));

    // They hold a permit, and only the control plane knows that there was a cluster.
    ETCD_NODES.into_iter().for_each(|node| cluster.wipe(node));
    ETCD_NODES.into_iter().for_each(bring_back);
    cluster.await_trouble("e1.test", "lost the cluster's data");
    for node in ETCD_NODES {
        assert_eq!(cluster.shell_on(node, "find /var/lib/etcd* -type f"), "");
    }
}

#[test]
#[ignore = "slow: founds three times"]
fn lost_events_start_afresh_and_a_second_founding_is_not_served() {
    let cluster = Node::configured("kimg:lab", "events_etcd = true", "", "--etcd 3");
    let identity = cluster.ask(IDENTITY);
    ETCD_NODES.into_iter().for_each(|node| cluster.cut_power(node));
    shell(&cluster.folder_of(""), "rm -r e?/state/var/lib/etcd-events/member");
    ETCD_NODES.into_iter().for_each(|node| cluster.switch_on(node));
    cluster.await_health(3, 0);
    assert_three_voters(&cluster, "e1", 2383);
    assert_eq!(cluster.ask(IDENTITY), identity);

    ETCD_NODES.into_iter().for_each(|node| cluster.wipe(node));
    cluster.shell_on("cp1", "ip route add blackhole 10.0.2.16/30");
    ETCD_NODES.into_iter().for_each(|node| cluster.switch_on(node));
    cluster.await_in_log("e1   kimg: ready: done", 3);
    cluster.shell_on("cp1", "ip route delete blackhole 10.0.2.16/30");
    cluster.await_trouble("10.0.2.15", "the etcd nodes hold another cluster");
    assert_eq!(cluster.shell_on("cp1", "systemctl show -P MainPID kube-apiserver"), "0");
}
