//! What each node costs a cluster: real workers that start together, and many more simulated ones.

mod usage;
mod worker;

use std::net::Ipv4Addr;
use std::thread;
use std::time::Duration;

use kimg_firstboot::config::Secrets;
use kimg_tests::node::{Node, within};
use kimg_tests::project::Project;
use kimg_tests::shell;

use self::usage::Usage;
use crate::{heading, row, seconds};

const SIMULATED: [u32; 2] = [250, 1000];
const AT_ONCE: u32 = 250;

/// They send no heartbeats, which are Kubernetes's own cost.
const SETTINGS: &str =
    "pod_range = '10.128.0.0/9'\nflags.kube-controller-manager.node-monitor-grace-period = '1h'";

/// `KIMG_BENCH_WORKERS` says how many start at once.
pub fn real_workers(project: &Project) {
    let count = std::env::var("KIMG_BENCH_WORKERS").map_or(40, |it| it.parse().unwrap());
    let names = Vec::from_iter((1..=count).map(|number| format!("w{number}")));
    let mut options = Vec::from_iter(names.iter().map(|name| format!("--off={name}")));
    options.push(format!("--workers={count}"));
    let cluster = Node::of_project(project, &Vec::from_iter(options.iter().map(String::as_str)));
    let before = Usage::of_machine();
    let took = seconds(|| {
        names.iter().for_each(|name| cluster.switch_on(name));
        within(Duration::from_secs(900), || match cluster.log() {
            log if log.matches("ready: done").count() > count => Ok(()),
            log => Err(log),
        });
    });
    let each = Usage::of_machine().since(before).each(count as u32);
    let status = seconds(|| cluster.await_health(1, count));
    heading(["Real workers", "All Ready", "Each, with its share of the control plane", "`status`"]);
    row([&count.to_string(), &format!("{took:.1} s"), &each, &format!("{status:.2} s")]);
}

pub fn simulated_workers(_: &Project) {
    heading([
        "Simulated workers",
        "All joined",
        "A control plane's agent, each",
        "A worker's",
        "The API server",
        "`status`",
    ]);
    SIMULATED.into_iter().for_each(simulate);
}

fn simulate(count: u32) {
    let cluster = Node::configured("kimg:lab", SETTINGS, "", "--workers 1");
    let secrets = std::fs::read_to_string(cluster.cluster_file.with_extension("secrets")).unwrap();
    let secrets = &Secrets::from_file(&secrets).unwrap();
    for name in ["cp1", "w1"] {
        cluster.shell_on(name, "ip route add 10.1.0.0/16 dev eth0");
    }
    let programs = [("cp1", "kimg-firstboot"), ("w1", "kimg-firstboot"), ("cp1", "kube-apiserver")];
    let usage = || programs.map(|(node, program)| Usage::of_program(&cluster, node, program));
    let address = |number: u32| Ipv4Addr::from(Ipv4Addr::new(10, 1, 0, 1).to_bits() + number);

    let before = usage();
    let on_the_switch = || {
        cluster.join_switch();
        shell("/".as_ref(), "ip route add local 10.1.0.0/16 dev lo");
        worker::answer_operators(secrets);
        let join = |first| {
            (first..count)
                .step_by(AT_ONCE as usize)
                .for_each(|it| worker::join(secrets, address(it)))
        };
        seconds(|| {
            thread::scope(|scope| {
                (0..AT_ONCE).for_each(|first| drop(scope.spawn(move || join(first))))
            })
        })
    };
    let took = thread::scope(|scope| scope.spawn(on_the_switch).join().unwrap());
    cluster.eventually(|| {
        match cluster.shell_on("w1", "ip route show proto 107 | wc -l").parse::<u32>() {
            Ok(routes) if count + 1 == routes => Ok(()),
            routes => Err(format!("the real worker has {routes:?} routes")),
        }
    });
    let after = usage();
    let [plane, worker, api] = [0, 1, 2].map(|at| after[at].since(before[at]).each(count));
    let asking = seconds(|| {
        assert_eq!(
            cluster.operate("status").unwrap().matches("healthy").count(),
            count as usize + 2
        )
    });
    row([
        &count.to_string(),
        &format!("{took:.1} s"),
        &plane,
        &worker,
        &api,
        &format!("{asking:.2} s"),
    ]);
}
