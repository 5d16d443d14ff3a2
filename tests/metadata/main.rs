//! Nodes that set themselves up from metadata. These tests need root.

mod clouds;
mod machine;
mod service;

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use kimg_tests::node::Node;
use kimg_tests::{assert_has, attempt, shell, succeed};
use nix::sched::{CloneFlags, unshare};
use serde_json::json;
use service::Service;

const BASE: &str = "kimg:base";
const READY: &str = "kimg: ready: done";
const NAMES: &str = "cat /etc/iscsi/initiatorname.iscsi /etc/nvme/hostnqn /etc/nvme/hostid";

const EC2: [(&str, &str); 7] = [
    ("instance-id", "i-0abc"),
    ("instance-type", "m7a.large"),
    ("local-hostname", "ip-10-0-2-15.eu-west-1.compute.internal"),
    ("placement/availability-zone", "eu-west-1b"),
    ("placement/region", "eu-west-1"),
    ("public-keys/", "0=mine"),
    ("public-keys/0/openssh-key", "ssh-ed25519 AAAA mine\n"),
];

const GCE: [(&str, &str); 6] = [
    ("instance/id", "42"),
    ("instance/name", "web"),
    ("instance/hostname", "web.c.shop.internal"),
    ("instance/zone", "projects/1/zones/europe-west1-b"),
    ("instance/machine-type", "projects/1/machineTypes/e2-small"),
    ("project/project-id", "shop"),
];

fn network_of(node: &Node) -> File {
    let pid = succeed(node.enter("--net").args(["sh", "-c", "readlink /proc/self/ns/net"]));
    let path = |pid| format!("/proc/{pid}/ns/net");
    let is_its = |path: &String| fs::read_link(path).is_ok_and(|link| link == Path::new(&pid));
    File::open(node.processes().into_iter().map(path).find(is_its).unwrap()).unwrap()
}

/// Starts the agent anew, as on a machine that has never had metadata.
fn start_over(node: &Node, datasource: &str) {
    node.shell(&format!(
        "systemctl stop kimg-firstboot; rm -f /var/lib/kimg/metadata.json
         systemctl set-environment 'KIMG_DATASOURCE={datasource}'; systemctl start kimg-firstboot"
    ));
}

/// Changes the seed folder, and has the agent read it again.
fn reseed(node: &Node, name: &str, text: &str) {
    succeed(node.enter("--all").args([
        "sh",
        "-c",
        r#"printf %s "$1" >/run/kimg/seed/$0"#,
        name,
        text,
    ]));
    node.shell("systemctl restart kimg-firstboot");
}

fn assert_unsaid(node: &Node, secret: &str) {
    let said = node.log() + &node.shell("journalctl --all -o export");
    assert!(!said.contains(secret), "{secret:?} is in:\n{said}");
}

#[test]
fn cloud_config_takes_effect_once_and_lasts() {
    let folder = tempfile::tempdir().unwrap();
    let make = |script| shell(folder.path(), script);
    let public_key = make("ssh-keygen -q -t ed25519 -N '' -f key; cat key.pub");
    let authority = make("openssl req -x509 -newkey ed25519 -nodes -keyout ca.key -subj /CN=ours");
    let user_data = include_str!("user-data.yaml").replace("PUBLIC_KEY", &public_key);
    let path = folder.path().join("user-data");
    fs::write(&path, user_data.replace("CERTIFICATE", &json!(authority).to_string())).unwrap();
    make("gzip user-data; base64 user-data.gz >user-data");
    let node = Node::container(BASE, &["--user-data", path.to_str().unwrap()]);

    let ssh = |script: &str| {
        let options = "-F none -o BatchMode=yes -o StrictHostKeyChecking=accept-new -i key";
        let mut ssh = node.enter("--net");
        ssh.current_dir(&folder).arg("ssh").args(options.split(' '));
        ssh.args(["-o", "UserKnownHostsFile=known", "debian@127.0.0.1", script]);
        node.eventually(|| attempt(&mut ssh))
    };
    assert_eq!(ssh("sudo cat /proc/sys/kernel/hostname"), "shop");
    assert_eq!(node.shell("getent passwd ada | cut -d: -f3,5"), r#"1500:A "%n" $HOME 'b'"#);
    assert_eq!(node.shell("id -Gn ada | xargs -n1 | sort | xargs"), "ada adm crew fresh");
    assert_has(&node.shell("passwd --status ada; passwd --status debian"), "ada P ");
    let file = node.shell("cd /home/ada; stat -c '%U:%G %a' 'a b%n'; cat 'a b%n'");
    assert_eq!(file, "ada:crew 640\nsecret-file \"%n\" $HOME\n'b'");
    assert!(node.shell("ls /var/tmp").contains("$HOME %n 'a'\n\"b\""));
    assert_eq!(node.shell("cd '/mnt/a b'; findmnt -no FSTYPE -T .; cat deferred"), "tmpfs\nhi");
    assert_has(
        &node.shell("systemd-analyze cat-config systemd/timesyncd.conf"),
        "\nNTP=192.0.2.123",
    );
    node.shell("openssl verify /usr/local/share/ca-certificates/kimg-1.crt");
    for note in [
        "`packages` has no effect: list packages under `[debian] packages` in the recipe",
        "writing /etc/orphan failed: chown",
        "/mnt/absent is not mounted",
        "script 1 failed: it ended with status 127",
    ] {
        assert_has(&node.log(), note);
    }
    assert_has(&node.shell("cat /var/log/kimg-scripts.log"), "secret-command");
    assert_eq!(
        node.shell("grep -rl secret- /var/lib/kimg /var/log/kimg* | xargs stat -c %a"),
        "600"
    );
    assert_unsaid(&node, "secret-");

    let names = node.shell(NAMES);
    node.shell("systemctl kill --signal KILL kimg-firstboot");
    node.await_in_log(READY, 2);
    node.shell("systemctl reboot");
    node.await_in_log(READY, 3);
    // The client would refuse a host key that had changed.
    assert_eq!(ssh("cat /var/log/order"), "bootcmd\nwrite_files\nruncmd\nbootcmd");
    assert_eq!(node.shell(NAMES), names);
    node.shell("mountpoint '/mnt/a b'");

    drop(node);
    let other = Node::container(BASE, &[]);
    assert!(other.shell(NAMES).lines().all(|line| !names.contains(line)));
    assert_eq!(other.shell("ls /home; ss -Hltn sport 22"), "");
}

#[test]
fn a_script_that_reboots_the_machine_runs_once() {
    let node = Node::container(BASE, &[]);
    reseed(&node, "user-data", "#!/bin/sh\r\necho ran >>/var/runs\r\nreboot\r\nsleep 60\r\n");
    node.await_in_log("kimg: systemd: started", 2);
    node.eventually(|| {
        let log = node.log();
        let this_boot = log.rsplit("kimg: systemd: started").next().unwrap();
        if this_boot.contains(READY) { Ok(()) } else { Err(log) }
    });
    assert_eq!(node.shell("cat /var/runs"), "ran");
}

#[test]
fn services_are_asked_properly_and_for_as_long_as_it_takes() {
    let node = Node::container(BASE, &[]);
    let service = Service::start(&network_of(&node), "127.0.0.1");
    let url = &service.url;
    let script = "## template: jinja\n#!/bin/sh\necho {{ v1.cloud_name }} {{ v1.region }} \"$INSTANCE_ID\" >/var/told";
    let told = || node.shell("cat /proc/sys/kernel/hostname /var/told");

    service.serve("/latest/meta-data/", &EC2);
    service.serve("/latest/", &[("user-data", script)]);
    (service.state().is_down, service.state().is_flaky) = (true, true);
    start_over(&node, &format!("ec2;s={url}"));
    node.await_in_log("waiting: latest/meta-data/instance-id from 127.0.0.1 (503", 1);
    service.state().is_down = false;
    node.await_in_log(READY, 2);
    assert_eq!(told(), "ip-10-0-2-15.eu-west-1.compute.internal\naws eu-west-1 i-0abc");
    assert_eq!(node.shell("cat ~debian/.ssh/authorized_keys"), "ssh-ed25519 AAAA mine");
    assert_unsaid(&node, "token-");

    service.serve("/computeMetadata/v1/", &GCE);
    service.serve("/computeMetadata/v1/", &[("instance/attributes/user-data", script)]);
    service.state().is_flaky = false;
    start_over(&node, &format!("gce;s={url}"));
    node.await_in_log(READY, 3);
    assert_eq!(told(), "web\ngce europe-west1 42");

    let id = "a \"b\" $HOME %n\\\n`c`";
    let meta_data = json!({ "instance-id": id, "region": "here" }).to_string();
    let include = format!("#include\n{url}/more?signature=secret\n");
    service.serve("/seed/", &[("meta-data", &meta_data), ("user-data", &include)]);
    service.serve("/", &[("more?signature=secret", &script.replace("echo", "/bin/echo"))]);
    start_over(&node, &format!("nocloud;s={url}/seed/;h=given"));
    node.await_in_log(READY, 4);
    assert_eq!(told(), format!("given\nnocloud here {id}"));
    assert_eq!(service.state().improper, 0);

    service.state().is_down = true;
    node.shell("echo other >/etc/hostname; systemctl restart kimg-firstboot");
    node.await_in_log("going by the metadata of the last boot", 1);
    node.await_in_log(READY, 5);
    assert_eq!(node.shell("cat /etc/hostname"), "given");
    assert_unsaid(&node, "signature");
}

#[test]
fn an_include_over_https_needs_a_trusted_certificate() {
    let node = Node::container(BASE, &[]);
    node.shell(
        "cd /srv; printf '#cloud-config\\nhostname: included' >more
         openssl req -x509 -newkey ed25519 -nodes -keyout key -out certificate -subj /CN=ours \
           -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:false
         systemd-run --same-dir openssl s_server -WWW -key key -cert certificate",
    );
    node.shell("rm /var/lib/kimg/metadata.json");
    reseed(&node, "user-data", "#include https://localhost:4433/more");
    node.await_in_log("waiting: an #include from localhost (io: invalid peer certificate", 1);
    node.shell("cat /srv/certificate >>/etc/ssl/certs/ca-certificates.crt");
    node.await_in_log(READY, 2);
    assert_eq!(node.shell("cat /etc/hostname"), "included");
}

#[test]
fn invalid_user_data_changes_nothing_and_opens_a_shell_only_by_choice() {
    let folder = tempfile::tempdir().unwrap();
    let recipe = folder.path().join("open.toml");
    fs::write(&recipe, "name = 'open'\nextends = ['kimg:base', 'kimg:console-shell']").unwrap();
    for (recipe, shells) in [(Path::new(BASE), ""), (&recipe, "0 /dev/console")] {
        let node = Node::container(recipe, &[]);
        let open_shells = "for p in $(grep -lx bash /proc/[0-9]*/comm); do p=${p%/comm}
                           echo $(stat -c %u $p) $(readlink $p/fd/0); done";
        let files = "find /etc /var/lib/kimg /home -type f -exec sha256sum {} + | sort";
        node.shell("rm /var/lib/kimg/metadata.json");
        let before = node.shell(files);
        let valid = "#cloud-config\nhostname: new\nusers: [ada]\nbootcmd: [touch /etc/ran]\n";
        reseed(&node, "user-data", &format!("{valid}ntp:\n  enabled: secret"));
        node.await_in_log("user-data: line 6: `ntp.enabled` must be true or false", 1);
        node.eventually(|| {
            Some(node.shell(open_shells)).filter(|it| it == shells).ok_or("no shell".into())
        });
        assert_eq!(node.shell(files), before);

        reseed(&node, "user-data", valid);
        node.await_in_log(READY, 2);
        assert_eq!(node.shell(&format!("{open_shells}; ls /etc/ran")), "/etc/ran");
    }
}

#[test]
fn a_network_config_is_applied_before_scripts_run() {
    let node = Node::container(BASE, &[]);
    node.shell(
        "ip link add spare address 52:54:00:00:00:0a type veth peer far; ip link set far up",
    );
    let script = "#!/bin/sh\nip -brief address show br0 >/var/seen";
    succeed(node.enter("--all").args([
        "sh",
        "-c",
        r#"echo "$0" >/run/kimg/seed/user-data"#,
        script,
    ]));
    let config = "version: 2\nethernets:\n  port: {match: {macaddress: 52:54:00:00:00:0A}, mtu: 1400}\n\
         bridges:\n  br0:\n    interfaces: [port]\n    addresses: [192.0.2.5/32, '2001:db8::5/64']\n    \
         routes: [{to: 198.51.100.0/24, via: 192.0.2.1, metric: 7}]\n    parameters: {stp: no}";
    reseed(&node, "network-config", config);
    node.await_in_log(READY, 2);
    assert_has(&node.shell("cat /var/seen"), "192.0.2.5/32 2001:db8::5/64");
    assert_has(&node.shell("ip link show master br0"), "mtu 1400");
    let route = "198.51.100.0/24 via 192.0.2.1 dev br0 proto static metric 7 onlink";
    node.eventually(|| {
        Some(node.shell("ip route")).filter(|it| it.contains(route)).ok_or("no route".into())
    });
    assert_eq!(
        node.shell("journalctl -qp warning -u systemd-networkd | grep /etc/systemd || :"),
        ""
    );

    reseed(&node, "network-config", "");
    node.await_in_log(READY, 3);
    assert_eq!(node.shell("ls /etc/systemd/network"), "");
}

/// A loop device on the host, until this is dropped.
struct Disk(String);

impl Drop for Disk {
    fn drop(&mut self) {
        succeed(Command::new("losetup").args(["--detach", &self.0]));
    }
}

#[test]
fn a_volume_is_formatted_only_when_blank() {
    let folder = tempfile::tempdir().unwrap();
    let on_host = |script: &str| shell(folder.path(), script);
    on_host("truncate -s 32M blank parted; sgdisk --new 1 parted; cp parted before");
    let disks =
        ["blank", "parted"].map(|file| Disk(on_host(&format!("losetup --find --show {file}"))));
    let node = Node::container(BASE, &[]);
    let plug_in = |Disk(path): &Disk| {
        node.shell(&format!("mknod {path} b {}", on_host(&format!("stat -c '%Hr %Lr' {path}"))));
    };
    let config = |Disk(path): &Disk| {
        format!(
            "#cloud-config\nvolumes: [{{mount: /srv/data, path: {path}}}]\n\
             write_files: [{{path: /srv/data/kept, content: once, append: true}}]"
        )
    };
    plug_in(&disks[1]);
    reseed(&node, "user-data", &config(&disks[1]));
    node.await_in_log("holds partitions or other data, and was left alone", 1);
    on_host("cmp parted before");

    plug_in(&disks[0]);
    reseed(&node, "user-data", &config(&disks[0]));
    node.await_in_log(READY, 2);
    assert_eq!(node.shell("findmnt -no SOURCE /srv/data"), disks[0].0);

    // The disk is late for this boot, and the node has forgotten it.
    node.shell("rm /var/lib/kimg/volumes.json; systemctl reboot");
    node.await_in_log(&format!("waiting: the disk {}, for /srv/data", disks[0].0), 1);
    plug_in(&disks[0]);
    node.await_in_log(READY, 3);
    assert_eq!(node.shell("cat /srv/data/kept"), "once");
    assert_eq!(node.log().matches("kimg: host: note: formatting").count(), 1);

    // `nofail` is the default, but etcd must not start on the folder beneath.
    reseed(&node, "user-data", "#cloud-config\nmounts: [[sdzz, /var/lib/etcd]]");
    node.await_in_log("kimg: host: waiting: /var/lib/etcd to mount", 1);
}

/// The service is on a link of its own, in a namespace that the test makes.
#[test]
fn pods_cannot_reach_the_metadata_service() {
    let node = Node::container("kimg:lab", &[]);
    node.start_web();
    let own = network_of(&node);
    let own = format!("/proc/{}/fd/{}", std::process::id(), std::os::fd::AsRawFd::as_raw_fd(&own));
    let make = || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        let script = format!(
            "ip link add near up type veth peer cloud netns {own}
             ip address add 192.0.2.254/24 dev near"
        );
        shell(Path::new("/"), &script);
        File::open("/proc/thread-self/ns/net").unwrap()
    };
    let cloud = std::thread::scope(|scope| scope.spawn(make).join().unwrap());
    node.shell("ip address add 192.0.2.1/24 dev cloud; ip link set cloud up");
    let [service, neighbour] = [(); 2].map(|()| Service::start(&cloud, "192.0.2.254"));
    let meta_data = "local-hostname: cp1\nprovider-id: 'rack://a b%n'\navailability-zone: z1";
    for server in [&service, &neighbour] {
        server.serve("/", &[("meta-data", meta_data), ("user-data", "#cloud-config")]);
    }
    start_over(&node, &format!("nocloud;s={}", service.url));
    node.await_in_log(READY, 2);

    let from_pod = |server: &Service| {
        let fetch = format!("exec web -- busybox timeout 10 wget -qO- {}/user-data", server.url);
        attempt(&mut node.kubectl_command(&fetch))
    };
    assert_eq!(node.eventually(|| from_pod(&neighbour)), "#cloud-config");
    assert_has(&from_pod(&service).unwrap_err(), "refused");
    let from_node = |user: &str| {
        let curl = ["curl", "-sS", "--noproxy", "*", &format!("{}/user-data", service.url)];
        attempt(node.enter("--net").args(["setpriv", "--reuid", user]).args(curl)).is_ok()
    };
    assert!(from_node("0") && !from_node("65534"));
    assert_has(&node.shell("nft list table inet kimg-metadata"), "169.254.169.254 tcp dport != 53");

    // A member of a cluster asks no more.
    let asked = service.state().requests;
    node.shell("systemctl restart kimg-firstboot kubelet");
    node.await_in_log(READY, 3);
    assert_eq!(service.state().requests, asked);
    let provider = || node.kubectl("get node cp1 -o jsonpath={.spec.providerID}");
    node.eventually(|| (provider() == "rack://a b%n").then_some(()).ok_or_else(provider));
    node.kubectl(
        "wait node/cp1 --for=jsonpath={.metadata.labels.topology\\.kubernetes\\.io/zone}=z1",
    );
}
