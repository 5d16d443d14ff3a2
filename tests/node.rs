//! Real nodes in containers. These tests need root.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use kimg_tests::node::{BUSYBOX, Node, kimg_run, turn};
use kimg_tests::{assert_has, attempt, kimg, succeed};
use nix::sched::{CloneFlags, unshare};
use tempfile::TempDir;

const BASE: &str = "kimg:base";
const LAB: &str = "kimg:lab";
const READY: &str = "kimg: ready: done";

/// A folder with `cluster.toml`, which has these settings besides the required ones.
fn cluster_with(settings: &str) -> (TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("cluster.toml");
    fs::write(&file, format!("name = 'test'\ncontrol_plane = ['192.0.2.1']\n{settings}")).unwrap();
    (folder, file.to_str().unwrap().into())
}

/// What `kimg run` says of a node that does not come up.
fn failure(options: &[&str]) -> String {
    let _turn = turn();
    let output =
        kimg_run(LAB).args(options).args(["--container", "--", "echo", "ran"]).output().unwrap();
    assert_eq!((output.status.code(), &*output.stdout), (Some(1), &b""[..]));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn pods_reach_services_by_name_before_and_after_a_reboot() {
    let node = Node::container(LAB, &[]);
    assert_has(&node.kubectl("get nodes --no-headers"), " Ready ");
    node.start_web();
    node.assert_web_reaches("web");
    assert_eq!(node.kubectl("logs web"), "serving");
    node.kubectl("create secret generic kept --from-literal=a=b");
    let objects =
        "get namespace/kube-system node/cp1 pod/web secret/kept -o jsonpath={..metadata.uid}";
    let before = (node.kubectl(objects), node.shell("cat /etc/machine-id"));

    let writable = "/etc/x /var/x /opt/x /usr/local/x /root/x /home/x";
    node.shell(&format!("touch {writable} /run/x; if touch /usr/bin/x; then false; fi"));
    // Later boots need no seed, and mend whatever the agent renders.
    node.shell("rm /run/kimg/seed/*; truncate -s0 /etc/kubernetes/pki/*.* /etc/containerd/*.toml");
    node.shell("systemctl reboot");
    node.await_in_log(READY, 2);

    assert_eq!((node.kubectl(objects), node.shell("cat /etc/machine-id")), before);
    node.shell(&format!("ls {writable}; test ! -e /run/x"));
    node.assert_web_reaches("web");
}

#[test]
#[ignore = "slow: fetches a second Kubernetes"]
fn kubernetes_1_33_works_too() {
    let folder = tempfile::tempdir().unwrap();
    let recipe = folder.path().join("older.toml");
    fs::write(&recipe, "name = 'older'\nextends = ['kimg:lab']\nvars.kubernetes = '1.33.4'")
        .unwrap();
    let node = Node::container(recipe, &[]);
    assert_has(&node.kubectl("get nodes --no-headers"), "v1.33.4");
    node.start_web();
    node.assert_web_reaches("web");
}

#[test]
fn the_cluster_files_settings_take_effect() {
    let text = r#"/var/log/a b%n$HOME;'\"#;
    let (_folder, file) = cluster_with(&format!(
        "pod_range = '10.8.0.0/20'\nservice_range = '10.9.0.0/24'\ndns_domain = 'test.internal'\n\
         extra_names = ['api.example.org']\n[flags.kube-scheduler]\ncert-dir = '''{text}'''\n\
         [flags.kubelet]\nmax-pods = 42"
    ));
    let node = Node::container(LAB, &["--cluster", &file]);
    node.start_web();
    node.assert_web_reaches("web.default.svc.test.internal");
    assert!(node.kubectl("get pod web -o jsonpath={.status.podIP}").starts_with("10.8.0."));
    assert_eq!(node.kubectl("get node cp1 -o jsonpath={.status.capacity.pods}"), "42");
    assert_eq!(node.kubectl("get --raw /readyz --tls-server-name api.example.org"), "ok");
    let arguments = node.shell("cat /proc/$(systemctl show -P MainPID kube-scheduler)/cmdline");
    assert_has(&arguments, &format!("\0--cert-dir={text}\0"));
    // The node itself reaches Services, though it has no default route.
    let fetch = ["curl", "-sk", "--noproxy", "*", "-m5", "https://10.9.0.1/readyz"];
    assert_eq!(succeed(node.enter("--net").args(fetch)), "ok");
}

#[test]
fn without_a_pod_network_the_api_is_up_for_installing_one() {
    let (_folder, file) = cluster_with("cni = 'none'");
    let node = Node::container(LAB, &["--cluster", &file]);
    assert_has(&node.kubectl("get nodes --no-headers"), "NotReady");
    assert_eq!(node.shell("ls /etc/cni/net.d"), "");
}

#[test]
fn listeners_authenticate_and_secrets_stay_secret() {
    let node = Node::container(LAB, &[]);
    let expected =
        ["*:10250", "*:10256", "*:6443", "0.0.0.0:811", "10.0.2.15:2379", "10.0.2.15:2380"];
    node.eventually(|| {
        let sockets = node.shell("ss -Hltun");
        let addresses = sockets.lines().filter_map(|line| line.split_whitespace().nth(4));
        let mut open: Vec<_> = addresses.filter(|address| !address.starts_with("127.")).collect();
        open.sort();
        if open == expected { Ok(()) } else { Err(sockets) }
    });
    let status = |url: &str, options: &[&str]| {
        let curl =
            ["curl", "-sk", "--noproxy", "*", "--http1.1", "-o/dev/null", "-w%{http_code}", url];
        attempt(node.enter("--net").args(curl).args(options)).ok()
    };
    assert_eq!(status("https://10.0.2.15:6443/readyz", &[]).unwrap(), "200");
    for url in ["https://10.0.2.15:6443/version", "https://10.0.2.15:10250/pods"] {
        assert_eq!(status(url, &[]).unwrap(), "401", "{url}");
    }
    let pki = node.cluster_file.with_file_name("cp1/state/changes/etc/kubernetes/pki");
    for url in ["https://10.0.2.15:2379/version", "https://10.0.2.15:2380/version"] {
        let as_client = |name: &str| {
            let file = |extension| format!("{}/{name}.{extension}", pki.display());
            status(url, &["--cert", &file("crt"), "--key", &file("key")])
        };
        assert_eq!(as_client("etcd/peer").unwrap(), "200");
        assert_eq!((status(url, &[]), as_client("kubelet-client")), (None, None), "{url}");
    }

    node.kubectl("create configmap open --from-literal=a=in-plain-sight");
    node.kubectl("create secret generic shut --from-literal=a=out-of-sight");
    let stored =
        node.shell("cat /var/lib/etcd/member/wal/*.wal | grep -aoE '[a-z-]+-sight' | sort -u");
    assert_eq!(stored, "in-plain-sight");

    let seen =
        node.log() + &node.shell("journalctl --all -o export; cat /proc/[0-9]*/cmdline || :");
    let keys = node.shell(
        "cat /etc/kubernetes/pki/*.key /run/kimg/seed/user-data /etc/kubernetes/encryption.json",
    );
    let secrets: Vec<_> = keys.split(['"', ' ', '\n']).filter(|word| word.len() >= 44).collect();
    assert!(secrets.len() > 20 && !secrets.iter().any(|secret| seen.contains(secret)));
    let readable = "find /etc/kubernetes /var/lib/kimg /var/lib/kubelet -type f -perm /044 \
                    -exec grep -lE 'PRIVATE KEY|key-data|secretbox' {} + || :";
    assert_eq!(node.shell(readable), "");
}

#[test]
fn a_node_keeps_to_itself() {
    let host_settings = || {
        let settings = "cd /proc/sys; grep . vm/overcommit_memory vm/max_map_count kernel/panic* \
                        kernel/pid_max kernel/core_pattern kernel/hostname kernel/keys/* fs/nr_open \
                        fs/inotify/* net/ipv4/ip_forward; ip -brief link";
        succeed(Command::new("sh").args(["-c", settings]))
    };
    let before = host_settings();
    let node = Node::container(LAB, &[]);
    assert_eq!(host_settings(), before);
    assert_eq!(node.shell("ip route show default"), "");
    assert_has(&node.shell("getent ahostsv4 cp1"), "10.0.2.15");
    node.shell("test ! -w /proc/sys/vm/swappiness; test ! -w /sys/kernel; test -w /proc/sys/net/ipv4/ip_forward");
}

#[test]
fn the_agent_is_small_and_can_be_killed() {
    let node = Node::container(LAB, &[]);
    let number = |script| node.shell(script).parse::<u64>().unwrap();
    assert!(number("stat -c %s /usr/bin/kimg-firstboot") <= 5 << 20);
    let resident =
        "grep VmRSS /proc/$(systemctl show -P MainPID kimg-firstboot)/status | tr -dc 0-9";
    assert!(number(resident) <= 15 << 10);

    let services = "systemctl show -P MainPID etcd kube-apiserver kubelet containerd";
    let before = node.shell(services);
    node.shell("systemctl kill --signal KILL kimg-firstboot");
    node.await_in_log(READY, 2);
    assert_eq!(node.shell(services), before);
    node.start_web();
    node.assert_web_reaches("web");
}

#[test]
fn a_node_that_lost_part_of_its_state_founds_nothing() {
    let node = Node::container(LAB, &[]);
    let identity = "get namespace kube-system -o jsonpath={.metadata.uid}";
    let before = node.kubectl(identity);
    let restart_after = |change: &str| {
        node.shell(&format!("systemctl stop kimg-firstboot kube-apiserver etcd; {change}"));
        node.shell("systemctl start kimg-firstboot");
    };
    restart_after("mv /var/lib/etcd/member /var/tmp");
    node.await_in_log("kimg: founding: failed: this node has held a cluster", 1);
    assert_eq!(node.shell("ls /var/lib/etcd"), "");

    restart_after("mv /var/tmp/member /var/lib/etcd; mv /var/lib/kimg/node.json /var/tmp");
    node.await_in_log("kimg: founding: failed: /var/lib/etcd holds data", 1);

    restart_after(
        r#"sed 's/^  "version": 1/  "version": 2/' /var/tmp/node.json >/var/lib/kimg/node.json"#,
    );
    node.await_in_log("node.json: format version 2 needs a newer kimg", 1);

    restart_after("mv /var/tmp/node.json /var/lib/kimg");
    node.await_in_log(READY, 2);
    assert_eq!(node.kubectl(identity), before);
}

#[test]
fn a_blank_node_founds_nothing_once_its_permit_has_ended() {
    let (folder, file) = cluster_with("");
    succeed(kimg().args(["cluster", "init", &file]));
    let ended = time::OffsetDateTime::now_utc().date();
    let options = ["--role=control-plane", &format!("--found-until={ended}T00:00:00Z")];
    let user_data = folder.path().join("user-data");
    fs::write(&user_data, succeed(kimg().args(["cluster", "user-data", &file]).args(options)))
        .unwrap();
    let said = failure(&["--user-data", user_data.to_str().unwrap()]);
    assert_has(&said, "failed at step `founding`: this node is blank, and its permit");
}

#[test]
fn a_failed_step_is_named_and_its_log_shown() {
    let (_folder, file) = cluster_with("flags.kube-apiserver.no-such-flag = true");
    let said = failure(&["--cluster", &file]);
    assert_has(&said, "failed at step `api-server`: kube-apiserver keeps exiting");
    assert_has(&said, "| Error: unknown flag: --no-such-flag");
}

#[test]
fn an_image_without_kubernetes_boots_and_kimg_exits_as_the_command_did() {
    let _turn = turn();
    for (script, code) in [("test -z \"$KIMG_CLUSTER\" && exit 7", 7), ("kill -KILL $$", 137)] {
        let output =
            kimg_run(BASE).args(["--container", "--", "sh", "-c", script]).output().unwrap();
        assert_has(&String::from_utf8_lossy(&output.stderr), "joins no cluster");
        assert_eq!(output.status.code(), Some(code));
    }
}

/// The "internet" here is a namespace that the test makes around kimg, with no route out.
#[test]
fn internet_gives_a_route_out() {
    let _turn = turn();
    succeed(kimg_run(LAB).args(["--container", "--", "true"]));
    // Only this thread and what it starts move there.
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    succeed(Command::new("sh").args(["-ec", "ip link set lo up; ip address add 192.0.2.1 dev lo"]));
    let server = TcpListener::bind("192.0.2.1:80").unwrap();
    std::thread::spawn(move || server.accept().unwrap().0.write_all(b"from outside\n"));

    let script = format!(
        "kubectl run fetch --restart=Never --image={BUSYBOX} -- busybox timeout 10 nc 192.0.2.1 80
         kubectl wait pod/fetch --for=jsonpath={{.status.phase}}=Succeeded; kubectl logs fetch"
    );
    let options = ["--container", "--internet", "--", "sh", "-ec", &script];
    assert_has(&succeed(kimg_run(LAB).args(options)), "from outside");
}

#[test]
fn however_a_run_ends_nothing_is_left() {
    for (signal, code) in [("INT", Some(130)), ("TERM", Some(143)), ("KILL", None)] {
        let mut node = Node::container(LAB, &[]);
        node.start_web();
        let (processes, scratch) =
            (node.processes(), node.cluster_file.parent().unwrap().to_owned());
        let name = scratch.file_name().unwrap().to_str().unwrap();
        let control_groups = || {
            let find = ["/sys/fs/cgroup", "-ignore_readdir_race", "-name", &format!("{name}*")];
            Command::new("find").args(find).output().unwrap().stdout.len()
        };
        assert!(processes.len() > 10 && control_groups() > 0);

        assert_eq!(node.stop_with(signal).code(), code);
        // A process that has ended has no root, even before it is reaped.
        let runs = |pid: &&u32| Path::new(&format!("/proc/{pid}/root/")).exists();
        node.eventually(|| {
            processes.iter().find(runs).map_or(Ok(()), |pid| Err(format!("{pid} runs")))
        });
        assert!(!fs::read_to_string("/proc/mounts").unwrap().contains(name));
        if signal == "KILL" {
            let next = ["--container", "--", "true"];
            succeed(kimg_run(BASE).args(next).env("TMPDIR", node.scratch_parent()));
        }
        assert_eq!((scratch.exists(), control_groups()), (false, 0), "after SIG{signal}");
    }
}
