//! Nodes in a cloud: its hardware, its store of secrets, and its word on which machines are left.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use kimg::run::qemu::{self, Accelerator};
use kimg_tests::node::{Node, turn};
use kimg_tests::project::Project;
use kimg_tests::{Running, assert_has, clouds, succeed};
use nix::sched::{CloneFlags, unshare};
use serde_json::json;

use crate::service::Service;
use crate::{EC2, GCE, READY, network_of};

fn offer(service: &Service, user_data: &str) {
    let identity = json!({ "AccessKeyId": "id", "SecretAccessKey": "secret", "Token": "session" });
    service.serve("/latest/meta-data/", &EC2);
    service.serve(
        "/latest/meta-data/iam/security-credentials/",
        &[("", "role"), ("role", &identity.to_string())],
    );
    service.serve("/latest/", &[("user-data", user_data)]);
    service.serve("/computeMetadata/v1/", &GCE);
    service.serve(
        "/computeMetadata/v1/instance/",
        &[
            ("attributes/user-data", user_data),
            ("service-accounts/default/token", r#"{"access_token": "token"}"#),
        ],
    );
}

/// `provider` is how the ids of that cloud's Nodes begin.
fn takes_its_keys_and_removes_gone_nodes(platform: &str, provider: &str) {
    let node = Node::container("kimg:lab", &["--off", "cp1"]);
    let folder = node.folder_of("cp1/state/changes/etc/systemd/system/kimg-firstboot.service.d");
    let url = clouds::URL;
    let settings = format!(
        "[Service]\nEnvironment=KIMG_DATASOURCE={platform};s=http://127.0.0.1:8998 AWS_ENDPOINT_URL={url} \
         CLOUDSDK_API_ENDPOINT_OVERRIDES_SECRETMANAGER={url} CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE={url}/compute"
    );
    fs::create_dir_all(&folder)
        .and_then(|()| fs::write(folder.join("test.conf"), settings))
        .unwrap();
    node.switch_on("cp1");
    node.shell_on("cp1", "true");
    let _clouds = clouds::start(node.enter("--net"));
    let post = |path: &str| {
        let mut curl = node.enter("--net");
        curl.args(["curl", "-fsS", "--noproxy", "*", &format!("{url}/{path}"), "--data-binary"]);
        succeed(curl.arg(format!("@{}", node.cluster_file.with_extension("secrets").display())))
    };

    let settings = fs::read_to_string(&node.cluster_file).unwrap();
    let secret = post(&format!("deposit/{platform}"));
    fs::write(&node.cluster_file, format!("secrets_in = '{secret}'\n{settings}")).unwrap();
    let user_data = node.operate("user-data --role control-plane").unwrap();
    assert!(!user_data.contains("PRIVATE KEY") && !user_data.contains("join_token"), "{user_data}");
    let machines = post(&format!("machines/{platform}"));
    offer(&Service::start_at(&network_of(&node), "127.0.0.1:8998"), &user_data);
    node.await_in_log(READY, 1);
    assert!(!node.shell("cat /var/lib/kimg/metadata.json").contains("credentials"));

    for (name, id) in ["cut-off", "gone"].into_iter().zip(machines.split(' ')) {
        let object = json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": { "name": name },
            "spec": { "providerID": format!("{provider}/{id}") },
            "status": { "conditions": [{ "type": "Ready", "status": "Unknown" }] },
        });
        node.create(&object);
    }
    node.kubectl("wait --for=delete node/gone --timeout=90s");
    assert_has(&node.kubectl("get nodes"), "cut-off");
}

#[test]
#[ignore = "slow: waits for a gone node to be removed"]
fn on_aws_a_node_takes_its_keys_and_removes_gone_nodes() {
    takes_its_keys_and_removes_gone_nodes("ec2", "aws:///eu-west-1b");
}

#[test]
#[ignore = "slow: as on AWS"]
fn on_gce_a_node_takes_its_keys_and_removes_gone_nodes() {
    takes_its_keys_and_removes_gone_nodes("gce", "gce://p/europe-west1-b");
}

/// Boots a control plane on a disk of 20 GiB, and returns its console.
fn boot(recipe: &str, disk_from: &str, hardware: &[&str], dhcp_options: &str) -> String {
    let (_turn, project) = (turn(), Project::with_shared_store(recipe));
    project.run("build --format raw,gce");
    project.write("c.toml", "name = 'c'\ncontrol_plane = ['192.0.2.11']");
    project.run("cluster init c.toml");
    let report =
        "runcmd: ['{ ip address; ip route; df -h --output=size /var; } | cat >/dev/ttyS0']";
    let user_data = project.run("cluster user-data c.toml --role control-plane") + "\n" + report;

    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    project.shell(&format!(
        "{disk_from}; chmod u+w disk.raw; truncate -s 20G disk.raw; mkdir seed
         ip tuntap add tap0 mode tap; ip address add 192.0.2.1/24 dev tap0; ip link set tap0 up"
    ));
    let service = Service::start(&File::open("/proc/thread-self/ns/net").unwrap(), "192.0.2.1");
    offer(&service, &user_data);
    service.state().is_flaky = true;
    let dnsmasq = format!(
        "--keep-in-foreground --conf-file --pid-file --port 0 --leasefile-ro --no-ping \
         --dhcp-range 192.0.2.11,192.0.2.11 {dhcp_options}"
    );
    let _dhcp = Running::start(Command::new("dnsmasq").args(dnsmasq.split(' ')));

    // The address alone is given. Which cloud this is, the node must tell from its firmware.
    let argument =
        format!("type=11,value=io.systemd.stub.kernel-cmdline-extra=ds=;s={}", service.url);
    let mut machine = qemu::bare_machine(project.folder(), Accelerator::Tcg).unwrap();
    let common = "-drive if=none,id=disk,format=raw,file=disk.raw -monitor unix:monitor,server,nowait \
                  -netdev tap,id=net,ifname=tap0,script=no -device virtio-net-pci,netdev=net,romfile=";
    machine.args(common.split(' ')).args(hardware).args(["-smbios", &argument]);
    let _machine = Running::start(machine.stdout(File::create(project.path("console")).unwrap()));
    project.await_text("console", READY, Duration::from_secs(1200));

    let mut monitor = UnixStream::connect(project.path("monitor")).unwrap();
    monitor.write_all(b"info blockstats\n").unwrap();
    let mut lines = BufReader::new(monitor).lines().map(Result::unwrap);
    let read = lines
        .find_map(|it| it.strip_prefix("disk: rd_bytes=")?.split(' ').next()?.parse::<u64>().ok());
    println!("read before Ready: {} MB", read.unwrap() / 1_000_000);
    assert_eq!(service.state().improper, 0);
    let console = project.shell("strings console");
    assert_has(&console, " 16G");
    console
}

#[test]
#[ignore = "boots a virtual machine"]
fn the_aws_image_boots_from_nvme() {
    let hardware =
        ["-device", "nvme,drive=disk,serial=vol0", "-smbios", "type=1,manufacturer=Amazon EC2"];
    let recipe = "extends = ['kimg:lab', 'kimg:aws']";
    let console = boot(recipe, "cp out/t.raw disk.raw", &hardware, "--dhcp-option 26,9001");
    ["instance i-0abc on ec2", "mtu 9001"].iter().for_each(|it| assert_has(&console, it));
}

#[test]
#[ignore = "boots a virtual machine"]
fn the_gce_image_boots_from_scsi_with_a_lone_address() {
    let hardware = [
        ["-device", "virtio-scsi-pci"],
        ["-device", "scsi-hd,drive=disk"],
        ["-smbios", "type=1,product=Google Compute Engine"],
    ];
    let dhcp = "--dhcp-option 1,255.255.255.255 --dhcp-option 26,1460 \
                --dhcp-option 121,192.0.2.1/32,0.0.0.0,0.0.0.0/0,192.0.2.1";
    let recipe = "extends = ['kimg:lab', 'kimg:gce']";
    let console = boot(recipe, "tar -xSf out/t.gce.tar.gz", hardware.as_flattened(), dhcp);
    for expected in ["instance 42 on gce", "mtu 1460", "192.0.2.11/32", "default via 192.0.2.1"] {
        assert_has(&console, expected);
    }
}
