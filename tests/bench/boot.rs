//! A container node's time to Ready and to a first pod, and the agent's footprint.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Instant;

use kimg_tests::project::Project;

use crate::{median, row};

const RUNS: usize = 5;

/// Prints the seconds that bare etcd and then kube-apiserver take to answer `/readyz`.
const FLOOR: &str = r#"
    ip link set lo up; began=$EPOCHREALTIME
    await_port() { until (: < /dev/tcp/127.0.0.1/$1) 2> /dev/null; do sleep 0.02; done; }
    await_page() { until curl --noproxy '*' -fsko /dev/null "$@"; do sleep 0.05; done; }
    chroot root etcd --data-dir /tmp/etcd &> /dev/null &
    await_port 2379; await_page http://127.0.0.1:2379/health
    chroot root kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address 192.0.2.1 \
        --tls-cert-file /tmp/certificate --tls-private-key-file /tmp/key --authorization-mode RBAC \
        --service-account-issuer floor --service-account-key-file /tmp/key \
        --service-account-signing-key-file /tmp/key --service-cluster-ip-range 10.96.0.0/12 &> /dev/null &
    await_port 6443; await_page https://127.0.0.1:6443/readyz
    echo $began $EPOCHREALTIME | awk '{ print $2 - $1 }'
"#;

/// Prints a line when the node is Ready, one when a pod runs, then the agent's resident KiB.
const ON_THE_NODE: &str = r#"
    echo ready
    kubectl run first --image kimg.local/busybox:1 -- sleep 60 > /dev/null
    kubectl wait --for=jsonpath='{.status.phase}'=Running pod/first
    sleep 3
    descendants() { for child in $(cat /proc/$1/task/*/children); do echo $child; descendants $child; done; }
    for pid in $(descendants $PPID 2> /dev/null); do
        awk '/^Name/ { name = $2 } /^VmRSS/ && name == "kimg-firstboot" { print $2 }' /proc/$pid/status
    done 2> /dev/null || true
"#;

pub fn speed(project: &Project) {
    project.run("build --format rootfs -o given");
    project.run("run recipe.toml --container -- true");
    project.write("floor", FLOOR);
    project.shell(
        "mkdir root; tar -C root -xf given/t.rootfs.tar; cd root/tmp
        openssl ecparam -genkey -name prime256v1 -noout -out key
        openssl req -x509 -key key -subj /CN=floor -out certificate; sync",
    );
    let floor = "rm -rf root/tmp/etcd; timeout 60 unshare --net --pid --kill-child bash floor";
    let runs: Vec<_> =
        (0..RUNS).map(|_| (project.shell(floor).parse().unwrap(), boot(project))).collect();
    let floor = median(runs.iter().map(|run| run.0).collect());
    let [ready, pod, resident] =
        [0, 1, 2].map(|at| median(runs.iter().map(|run| run.1[at]).collect()));
    for (work, ours, target) in
        [("Container node Ready", ready, "1.75×"), ("First pod running", pod, "2.5×")]
    {
        let ratio = format!("{:.2}× the floor", ours / floor);
        row([work, &format!("{ours:.1} s"), &format!("boot floor {floor:.1} s"), &ratio, target]);
    }
    let size = project.path("root/usr/bin/kimg-firstboot").metadata().unwrap().len() as f64;
    row([
        "Agent, static and stripped",
        &format!("{:.1} MiB", size / 1024. / 1024.),
        "",
        "",
        "5 MiB",
    ]);
    row(["Agent, resident when idle", &format!("{:.1} MiB", resident / 1024.), "", "", "15 MiB"]);
}

fn boot(project: &Project) -> [f64; 3] {
    let mut command = project.kimg("run recipe.toml --container -- bash -ec");
    let began = Instant::now();
    let mut run =
        command.arg(ON_THE_NODE).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let lines = BufReader::new(run.stdout.take().unwrap()).lines();
    let lines: Vec<_> = lines.map(|line| (line.unwrap(), began.elapsed().as_secs_f64())).collect();
    assert!(run.wait().unwrap().success(), "{lines:?}");
    [lines[0].1, lines[1].1, lines[2].0.parse().unwrap()]
}
