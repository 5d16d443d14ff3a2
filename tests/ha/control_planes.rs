//! Control planes that found a cluster, and lose their power or their disks.

use std::fs;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use kimg_tests::node::{Node, within};
use kimg_tests::{assert_has, attempt, shell};
use serde_json::{Value, json};

use crate::pods::{address, assert_reaches, assert_reaches_by_ipv6, call, serve_on};
use crate::{IDENTITY, ask_etcd, assert_three_voters, start};

const CONTROL_PLANES: [&str; 3] = ["cp1", "cp2", "cp3"];
const ADDRESSES: [&str; 3] = ["10.0.2.15", "10.0.2.16", "10.0.2.17"];
/// Cuts a control plane's power under a writing client, then brings it back with an empty disk.
fn lose_and_replace(cluster: &Node, victim: usize) {
    let acknowledged = Arc::new(Mutex::new(Vec::new()));
    let body = cluster.folder_of("write.json");
    fs::write(&body, r#"{"metadata": {"generateName": "write-"}}"#).unwrap();
    let create = "create --request-timeout=3s --raw /api/v1/namespaces/default/configmaps -f";
    let mut create = cluster.kubectl_command(create);
    create.arg(body);
    let (written, (keep_writing, wanted)) = (acknowledged.clone(), mpsc::channel::<()>());
    let writer = std::thread::spawn(move || {
        while wanted.try_recv() == Err(mpsc::TryRecvError::Empty) {
            let object = attempt(&mut create).map(|it| serde_json::from_str::<Value>(&it).unwrap());
            written.lock().unwrap().extend(object.map(|it| it["metadata"]["name"].clone()));
        }
    });
    let await_more_writes = || {
        let goal = acknowledged.lock().unwrap().len() + 10;
        let is_reached = || acknowledged.lock().unwrap().len() >= goal;
        cluster.eventually(|| is_reached().then_some(()).ok_or("writes have stopped".into()));
    };

    await_more_writes();
    cluster.wipe(CONTROL_PLANES[victim]);
    await_more_writes();
    drop(keep_writing);
    writer.join().unwrap();
    for worker in ["w1", "w2"] {
        let renewal =
            format!("get -n kube-node-lease lease/{worker} -o jsonpath={{.spec.renewTime}}");
        let before = cluster.ask(&renewal);
        let is_renewed = || cluster.ask(&renewal) != before;
        cluster.eventually(|| is_renewed().then_some(()).ok_or(format!("{worker} is silent")));
    }
    cluster.await_trouble(ADDRESSES[victim], "absent");
    assert_reaches(cluster, "w1", "w2");

    cluster.switch_on(CONTROL_PLANES[victim]);
    cluster.await_health(3, 2);
    assert_three_voters(cluster, "cp1", 2379);
    let stored = cluster.shell_on(
        CONTROL_PLANES[victim],
        "kubectl --kubeconfig /etc/kubernetes/admin.conf -s https://127.0.0.1:6443 get cm -o name",
    );
    for name in acknowledged.lock().unwrap().iter() {
        assert_has(&stored, name.as_str().unwrap());
    }
}

/// Runs pods on five nodes, which are to stay Ready and in touch through `trouble`.
fn outlast(cluster: &Node, trouble: impl FnOnce()) {
    cluster.await_health(3, 2);
    ["w1", "w2", "cp2"].into_iter().for_each(|node| serve_on(cluster, node));
    assert_reaches(cluster, "w1", "w2");
    assert_reaches(cluster, "cp2", "w1");

    let ready_since =
        r#"get nodes w1 w2 -o jsonpath={..conditions[?(@.type=="Ready")].lastTransitionTime}"#;
    let before = cluster.ask(ready_since);
    trouble();
    assert_eq!(cluster.ask(ready_since), before);
    assert_reaches(cluster, "w2", "w1");
}

/// As under Vagrant, the default route is on a second interface with one address for all.
const SECOND_INTERFACE: &str = "#cloud-config
bootcmd:
  - ip link add eth1 up type veth peer nowhere; ip link set nowhere up
  - ip address add 198.51.100.7/24 dev eth1; ip route add default via 198.51.100.1
";

#[test]
fn five_dual_stack_nodes_carry_pods_and_survive_the_loss_of_the_floating_address() {
    let settings = "floating_address = '192.0.2.9'\nipv6 = {}\ndns_for_hosts = true";
    let cluster =
        Node::configured("kimg:lab", settings, SECOND_INTERFACE, "--control-planes 3 --workers 2");
    let holders = || {
        let holds = |&index: &usize| {
            cluster.shell_on(CONTROL_PLANES[index], "ip address").contains("10.0.2.14/32")
        };
        (0..3).filter(holds).collect::<Vec<_>>()
    };
    outlast(&cluster, || {
        assert_reaches_by_ipv6(&cluster, "w1", "w2");
        let service = cluster.ask("get service on-w2 -o jsonpath={.spec.clusterIP}");
        let on_host =
            "getent hosts on-w2.default.svc.cluster.local; cat /run/systemd/resolve/resolv.conf";
        let answer = cluster.shell_on("w1", on_host);
        assert!(answer.starts_with(&service) && !answer.contains("10.96.0.10"), "{answer}");

        let flap = "ip address delete 10.0.2.19/24 dev eth0; ip address add 10.0.2.19/24 dev eth0";
        cluster.shell_on("w2", flap);
        within(Duration::from_secs(30), || call(&cluster, "w1", &address(&cluster, "w2", 0)));

        // The kubeconfig leads to the floating address alone.
        let [holder] = holders()[..] else { panic!("held by {:?}", holders()) };
        lose_and_replace(&cluster, holder);
        assert!(holders().len() == 1 && holders() != [holder]);
    });
    let addresses = cluster.ask("get node/cp1 node/w1 endpointslice/kubernetes -o yaml");
    assert!(addresses.contains("10.0.2.15") && !addresses.contains("198.51.100.7"), "{addresses}");
}

#[test]
#[ignore = "slow: replaces three control planes in turn"]
fn every_founder_can_be_replaced() {
    let cluster = start("--control-planes 3 --workers 2");
    outlast(&cluster, || [2, 1, 0].into_iter().for_each(|it| lose_and_replace(&cluster, it)));
}

#[test]
#[ignore = "slow: wipes two control planes of three"]
fn no_wipe_brings_about_a_second_cluster() {
    let cluster = start("--control-planes 3");
    let identity = cluster.ask(IDENTITY);
    let assert_no_etcd_on = |node| assert_eq!(cluster.shell_on(node, "ls /var/lib/etcd"), "");
    assert_has(&cluster.operate("found --yes").unwrap_err(), "belongs to a cluster already");

    // The wiped are a majority, hear each other, and hold a permit. The survivor is cut off.
    ["cp2", "cp3"].into_iter().for_each(|node| cluster.wipe(node));
    let routes = "blackhole 10.0.2.16/31";
    cluster.shell_on("cp1", &format!("ip route add {routes}"));
    ["cp2", "cp3"].into_iter().for_each(|node| cluster.switch_on(node));
    ADDRESSES[1..].iter().for_each(|at| cluster.await_trouble(at, "for 10.0.2.15 to answer"));
    cluster.shell_on("cp1", &format!("ip route delete {routes}"));
    for address in ADDRESSES {
        cluster.await_trouble(address, "10.0.2.16, 10.0.2.17 lost the cluster's data");
    }
    ["cp2", "cp3"].into_iter().for_each(assert_no_etcd_on);

    cluster.operate("restore --yes").unwrap();
    cluster.await_health(3, 0);
    assert_three_voters(&cluster, "cp1", 2379);
    assert_eq!(cluster.ask(IDENTITY), identity);
}

#[test]
#[ignore = "slow: starts four nodes one by one"]
fn after_the_permit_only_the_operator_founds() {
    let cluster = start("--control-planes 3 --workers 1 --off cp1 --off cp2 --off cp3 --off w1");
    let end_permit =
        "sed -i 's/found_until: .*/found_until: 2020-01-01T00:00:00Z/' */seed/user-data";
    shell(&cluster.folder_of(""), end_permit);

    cluster.switch_on("w1");
    cluster.eventually(|| {
        let said = cluster.operate("status --node 10.0.2.18").unwrap_err();
        said.contains("joining: waiting for an API server").then_some(()).ok_or(said)
    });
    cluster.switch_on("cp3");
    cluster.await_trouble(ADDRESSES[2], "for 10.0.2.15, 10.0.2.16 to answer");
    assert_has(&cluster.operate("logs cp3").unwrap(), "kimg: founding: started");
    cluster.switch_on("cp1");
    cluster.await_trouble(ADDRESSES[0], "for 10.0.2.16 to answer");
    assert_has(&cluster.operate("found --yes").unwrap_err(), "10.0.2.16 may hold a cluster");
    cluster.switch_on("cp2");
    ADDRESSES.iter().for_each(|at| cluster.await_trouble(at, "run `kimg cluster found`"));
    assert_has(&cluster.operate("found").unwrap_err(), "add --yes");
    CONTROL_PLANES.iter().for_each(|it| assert_eq!(cluster.shell_on(it, "ls /var/lib/etcd"), ""));

    assert!(cluster.log().matches("founding: failed").count() < 100, "no pause between attempts");

    cluster.operate("found --yes").unwrap();
    cluster.await_health(3, 1);
    assert_has(&cluster.operate("logs w1 kubelet -n 10000").unwrap(), "Successfully registered");
}

#[test]
#[ignore = "slow: five control planes"]
fn five_control_planes_found_together_and_two_are_replaced_at_once() {
    let cluster = start("--control-planes 5");
    let identity = cluster.ask(IDENTITY);
    ["cp1", "cp4"].into_iter().for_each(|node| cluster.wipe(node));
    ["cp1", "cp4"].into_iter().for_each(|node| cluster.switch_on(node));
    cluster.await_health(5, 0);
    assert_eq!(cluster.ask(IDENTITY), identity);
}

#[test]
#[ignore = "slow: restarts the agents at every step"]
fn agents_that_are_killed_at_every_step_still_form_the_cluster() {
    let cluster = start("--control-planes 3 --workers 1 --off cp2 --off cp1 --off cp3 --off w1");
    let kill_at_each_new_step = r#"
        until test -S /run/systemd/journal/stdout -a -S /run/systemd/private; do sleep 0.05; done
        seen=; journalctl --follow --no-tail -o cat -u kimg-firstboot | while read -r _ step event _; do
            case "$event $seen" in started*" $step"*) continue;; started*) ;; *) continue;; esac
            seen="$seen $step"; systemctl kill --signal KILL kimg-firstboot || :
            if test $step = ready:; then echo $seen; kill $(cat /proc/$$/task/*/children); fi
        done || :"#;
    std::thread::scope(|scope| {
        for (node, step) in
            [("cp1", "etcd:"), ("cp2", "etcd:"), ("cp3", "etcd:"), ("w1", "joining:")]
        {
            cluster.switch_on(node);
            let cluster = &cluster;
            scope.spawn(move || assert_has(&cluster.shell_on(node, kill_at_each_new_step), step));
        }
    });
    cluster.await_health(3, 1);
    assert_three_voters(&cluster, "cp1", 2379);
    ["w1", "cp1"].into_iter().for_each(|node| serve_on(&cluster, node));
    assert_reaches(&cluster, "w1", "cp1");
}

#[test]
#[ignore = "slow: a silent learner is given 20 s"]
fn a_dead_learner_does_not_block_a_replacement() {
    let cluster = start("--control-planes 3");
    cluster.wipe("cp3");
    let members = ask_etcd(&cluster, "cp1", 2379, "list", &json!({})).unwrap()["members"].take();
    let mut members = members.as_array().unwrap().iter();
    let wiped = members.find(|member| member["name"] == ADDRESSES[2]).unwrap();
    let learner = json!({ "peerURLs": ["https://10.0.2.99:2380"], "isLearner": true });
    for (verb, request) in [("remove", json!({ "ID": wiped["ID"] })), ("add", learner)] {
        cluster.eventually(|| ask_etcd(&cluster, "cp1", 2379, verb, &request));
    }
    cluster.switch_on("cp3");
    cluster.await_trouble(ADDRESSES[2], "10.0.2.99 to finish joining");
    cluster.await_health(3, 0);
    assert_three_voters(&cluster, "cp1", 2379);
}
