//! Container nodes' times to Ready and to a first pod, and the agent's footprint.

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

/// Lets the cluster settle, then prints a line as it starts a worker, and one when that is Ready.
const LATER_WORKER: &str = r#"
    exec 3< <(timeout 60 kubectl get nodes --watch); sleep 8
    echo started; rm "$KIMG_NODES/w1/off"
    grep -m1 '^w1 *Ready' <&3; kill $!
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
    clusters(project, floor);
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

fn clusters(project: &Project, floor: f64) {
    let sample = |work: &dyn Fn() -> f64| median((0..3).map(|_| work()).collect());
    let together = sample(&|| timed_lines(project, "--control-planes 3 --workers 2", "echo")[0].1);
    let (beside, ratio) =
        (format!("boot floor {floor:.1} s"), format!("{:.2}× the floor", together / floor));
    row([
        "Three control planes and two workers Ready",
        &format!("{together:.1} s"),
        &beside,
        &ratio,
        "6×",
    ]);
    let later = sample(&|| {
        let lines = timed_lines(project, "--control-planes 3 --workers 1 --off w1", LATER_WORKER);
        lines[1].1 - lines[0].1
    });
    row(["A later worker Ready", &format!("{later:.1} s"), "", "", "3 s"]);
}

fn boot(project: &Project) -> [f64; 3] {
    let lines = timed_lines(project, "--control-planes 1", ON_THE_NODE);
    [lines[0].1, lines[1].1, lines[2].0.parse().unwrap()]
}

/// What `script` prints under `kimg run`, each line with the seconds since the run began.
fn timed_lines(project: &Project, options: &str, script: &str) -> Vec<(String, f64)> {
    let mut command = project.kimg(&format!("run recipe.toml --container {options} -- bash -ec"));
    let began = Instant::now();
    let mut run = command.arg(script).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let lines = BufReader::new(run.stdout.take().unwrap()).lines();
    let lines: Vec<_> = lines.map(|line| (line.unwrap(), began.elapsed().as_secs_f64())).collect();
    assert!(run.wait().unwrap().success(), "{lines:?}");
    lines
}
