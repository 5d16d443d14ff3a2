//! Kubernetes on a machine with a kernel, a clock and a power switch of its own.

use std::fs;
use std::time::SystemTime;

use kimg_tests::node::{BUSYBOX, Node};
use kimg_tests::{assert_has, kimg, succeed};

use crate::Bench;

const NETWORK: &str = "-nic user,model=virtio-net-pci,restrict=on";

#[test]
#[ignore = "boots a virtual machine"]
fn the_lab_disk_boots_to_a_ready_node_and_keeps_its_cluster() {
    let node = Node::machine("kimg:lab", &[]);
    assert_has(&node.kubectl("get nodes --no-headers"), " Ready ");
    node.start_web();
    node.assert_web_reaches("web");
    let objects = "get namespace/kube-system node/cp1 pod/web -o jsonpath={..metadata.uid}";
    let before = node.kubectl(objects);

    // To systemd, SIGINT is Ctrl-Alt-Del. The node has no default route, or it stays up.
    let on_host = r#"--overrides={"spec":{"hostPID":true,"hostNetwork":true}}"#;
    let run =
        format!("run reboot --image={BUSYBOX} --restart=Never --privileged {on_host} -- sh -c");
    succeed(node.kubectl_command(&run).arg("ip route | grep ^default || kill -INT 1"));
    node.await_in_log("kimg: ready: done", 2);
    assert_eq!(node.kubectl(objects), before);
}

/// A lone control plane, which runs `script` as a service from early in each boot.
fn control_plane(script: &str, hardware: &'static str) -> Bench {
    let helpers = r#"
        export KUBECONFIG=/etc/kubernetes/admin.conf
        await() { grep -q "$1" <(journalctl --boot --follow --no-tail --unit kimg-firstboot); }
        trap 'echo "probe: $report" >/dev/console' EXIT
    "#;
    let bench = Bench::new(
        &format!(
            "name = 'probe'\nextends = ['kimg:lab']\n\
             file = [{{ path = '/usr/lib/probe', text = {:?} }}]",
            [helpers, script].concat()
        ),
        hardware,
    );
    fs::write(bench.path("c.toml"), "name = 'c'\ncontrol_plane = ['10.0.2.15']").unwrap();
    let cluster =
        |words: &[&str]| succeed(kimg().current_dir(&bench.folder).arg("cluster").args(words));
    cluster(&["init", "c.toml"]);
    let user_data = cluster(&["user-data", "c.toml", "--role", "control-plane"]);
    let start_probe = "\nbootcmd: [systemd-run bash -e /usr/lib/probe]\n";
    fs::write(bench.path("seed/user-data"), user_data + start_probe).unwrap();
    bench.fresh("a");
    bench
}

const RUN_A_POD: &str = "
    kubectl create deployment web --image kimg.local/busybox:1 -- sleep 999
    kubectl wait deployment/web --for condition=Available --timeout 300s
";

#[test]
#[ignore = "boots a virtual machine"]
fn power_cuts_during_the_first_boot_end_in_a_working_node() {
    let script = format!(
        r#"await 'ready: done'; {RUN_A_POD}
        report="empty files [$(find /etc/kubernetes /var/lib/kimg/node.json -type f -empty)]""#
    );
    let bench = control_plane(&script, NETWORK);
    for moment in ["configuration: done", "etcd: started", "etcd: done", "kubelet: started"] {
        assert_has(&bench.boot_until(&["a"], &format!("kimg: {moment}")), moment);
    }
    assert_has(&bench.boot_until(&["a"], "probe: "), "probe: empty files []");
}

#[test]
#[ignore = "boots a virtual machine"]
fn a_clock_from_1970_and_then_ten_hours_fast_still_ends_ready() {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    // The controller manager gives a silent node 50 s. A kubelet that restarts may also report NotReady.
    let script = format!(
        r#"set_clock() {{ date -s @$(({now} + $(cut -d. -f1 /proc/uptime) + $1)); }}
        await 'clock to be set'; set_clock 36000
        await 'ready: done'; set_clock 0
        {RUN_A_POD}
        sleep 90
        kubectl get events -o wide --field-selector reason=NodeNotReady | tee /run/events >/dev/console
        report="$(kubectl get node probe --no-headers), lost $(grep -c node-controller /run/events || :)""#
    );
    let bench =
        control_plane(&script, "-nic user,model=virtio-net-pci,restrict=on -rtc base=1970-01-02");
    let console = bench.boot_until(&["a"], "probe: ");
    assert_has(&console, "probe: probe   Ready ");
    assert_has(&console, ", lost 0");
}
