//! Container nodes' times to Ready and to a first pod, and the agent's footprint.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Instant;

use kimg_tests::project::Project;
use kimg_tests::workspace;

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

/// Prints a line at once, one as it starts a worker in the settled cluster, and one when that is Ready.
const LATER_WORKER: &str = r#"
    echo five; exec 3< <(timeout 60 kubectl get nodes --watch); sleep 8
    echo started; rm "$KIMG_NODES/w3/off"
    grep -m1 '^w3 *Ready' <&3; kill $!
"#;

/// Also builds the root that nodes boot. Returns what measures the floor once.
fn set_up_floor(project: &Project) -> impl Fn() -> f64 {
    project.run("build --format rootfs -o given");
    project.run("run recipe.toml --container -- true");
    project.write("floor", FLOOR);
    project.shell(
        "rm -rf root; mkdir root; tar -C root -xf given/t.rootfs.tar; cd root/tmp
        openssl ecparam -genkey -name prime256v1 -noout -out key
        openssl req -x509 -key key -subj /CN=floor -out certificate; sync",
    );
    let floor = "rm -rf root/tmp/etcd; timeout 60 unshare --net --pid --kill-child bash floor";
    move || project.shell(floor).parse().unwrap()
}

pub fn speed(project: &Project) {
    let floor = set_up_floor(project);
    let runs: Vec<_> = (0..RUNS).map(|_| (floor(), boot(project))).collect();
    let floor = median(runs.iter().map(|run| run.0).collect());
    let [ready, pod, resident] =
        [0, 1, 2].map(|at| median(runs.iter().map(|run| run.1[at]).collect()));
    beside_floor("Container node Ready", ready, floor, "1.75×");
    beside_floor("First pod running", pod, floor, "2.5×");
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

/// Three control planes and two workers, and then one more worker.
pub fn clusters(project: &Project) {
    let floor = set_up_floor(project);
    let folder = workspace().join("tests/bench/kubeadm");
    project.shell(&format!("cp -r {folder:?} ."));
    let nodes = "--control-planes 3 --workers 3 --off w3";
    let all_off = "--off cp1 --off cp2 --off cp3 --off w1 --off w2";
    let sample = |_| {
        let ours = timed_lines(project, &format!("recipe.toml {nodes}"), LATER_WORKER);
        let options = format!("kubeadm/recipe.toml {nodes} {all_off}");
        let theirs = timed_lines(project, &options, "bash kubeadm/lead.sh");
        let between = |lines: &[(String, f64)], first: usize| lines[first + 1].1 - lines[first].1;
        [floor(), ours[0].1, between(&ours, 1), between(&theirs, 0), between(&theirs, 2)]
    };
    let runs: Vec<_> = (0..3).map(sample).collect();
    let [floor, five, later, their_five, their_later] =
        std::array::from_fn(|at| median(runs.iter().map(|run| run[at]).collect()));
    let work = "Three control planes and two workers Ready";
    beside_floor(work, five, floor, "6×");
    for (work, ours, theirs, target) in
        [("The same", five, their_five, ""), ("A later worker Ready", later, their_later, "3 s")]
    {
        let ratio = format!("{:.1}× as fast", theirs / ours);
        row([work, &format!("{ours:.1} s"), &format!("kubeadm {theirs:.1} s"), &ratio, target]);
    }
}

fn beside_floor(work: &str, ours: f64, floor: f64, target: &str) {
    let ratio = format!("{:.2}× the floor", ours / floor);
    row([work, &format!("{ours:.1} s"), &format!("boot floor {floor:.1} s"), &ratio, target]);
}

fn boot(project: &Project) -> [f64; 3] {
    let lines = timed_lines(project, "recipe.toml", ON_THE_NODE);
    [lines[0].1, lines[1].1, lines[2].0.parse().unwrap()]
}

/// What `script` prints under `kimg run`, each line with the seconds since the run began.
pub fn timed_lines(project: &Project, options: &str, script: &str) -> Vec<(String, f64)> {
    let mut command = project.kimg(&format!("run --container {options} -- bash -ec"));
    let began = Instant::now();
    let mut run = command.arg(script).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let lines = BufReader::new(run.stdout.take().unwrap()).lines();
    let lines: Vec<_> = lines.map(|line| (line.unwrap(), began.elapsed().as_secs_f64())).collect();
    assert!(run.wait().unwrap().success(), "{lines:?}");
    lines
}
