//! Machines that netboot, in QEMU.

use std::fs::File;
use std::process::{Command, Stdio};
use std::time::Duration;

use kimg::run::qemu::{self, Accelerator};
use kimg_tests::node::{BUSYBOX, Node, turn};
use kimg_tests::project::Project;
use kimg_tests::{Running, assert_has, attempt};

use crate::{serve, site};

const RECIPE: &str = "extends = ['kimg:lab', 'kimg:metal']";
const MAC: &str = "52:54:00:00:00:0a";
const PATIENCE: Duration = Duration::from_secs(1500);

/// Leaves out QEMU's own iPXE, so that the firmware's PXE is used.
const NO_ROM: &str = ",romfile=";

fn switch_on(project: &Project, mut machine: Command, bridge: &str, rom: &str) -> Running {
    project.shell(&format!(
        "ip link show tap0 || ip tuntap add tap0 mode tap; ip link set tap0 master {bridge} up"
    ));
    machine.args(["-netdev", "tap,id=net,ifname=tap0,script=no", "-device"]);
    machine.arg(format!("virtio-net-pci,netdev=net,mac={MAC},bootindex=9{rom}"));
    let console = File::create(project.path("console")).unwrap();
    Running::start(machine.stdin(Stdio::null()).stdout(console))
}

/// The site's DHCP server, which would have iPXE boot something else. It is on another port of the switch.
fn dnsmasq(project: &Project) -> Running {
    let plug_in = format!(
        "ip link add rack1 type veth peer port netns /proc/{}/task/{}/ns/net
        ip address add 192.0.2.2/24 dev rack1; ip link set rack1 up
        exec dnsmasq --keep-in-foreground --conf-file --pid-file --port 0 --leasefile-ro --no-ping \
            --dhcp-option 3 --dhcp-boot tag:ipxe,other --dhcp-userclass set:ipxe,iPXE \
            --dhcp-range 192.0.2.0,static --dhcp-host {MAC},192.0.2.11",
        std::process::id(),
        nix::unistd::gettid(),
    );
    let server = Running::start(Command::new("unshare").args(["--net", "sh", "-ec", &plug_in]));
    project.shell(
        "for _ in {1..100}; do ip link set port master rack up && exit; sleep 0.1; done; false",
    );
    server
}

#[test]
#[ignore = "boots a virtual machine"]
fn uefi_installs_after_a_power_cut_and_becomes_ready() {
    let _turn = turn();
    let host =
        format!("[hosts.cp1]\nmacs = ['{MAC}']\nrole = 'control-plane'\ninstall.size = '8GiB'");
    let project = site(RECIPE, &host);
    project.shell(
        "mkdir seed; truncate -s 8G used blank; mkfs.ext4 -q used; cp --sparse=always used before",
    );
    let _servers = (dnsmasq(&project), serve(&project, "rack"));
    let machine = || {
        let machine = qemu::machine(project.folder(), &["used", "blank"], Accelerator::Tcg);
        switch_on(&project, machine.unwrap(), "rack", NO_ROM)
    };

    let first = machine();
    project.await_text("console", "install: note: writing /dev/vdb", PATIENCE);
    project.shell(
        "for _ in {1..600}; do test $(stat -c %b blank) = 0 || exit 0; sleep 0.1; done; false",
    );
    drop(first);
    let _second = machine();
    project.await_text("console", "install: note: writing /dev/vdb", PATIENCE);
    project.await_text("console", "kimg: ready: done", PATIENCE);
    project.await_text("progress", "cp1       ready", PATIENCE);
    assert_has(&project.read("progress"), "netboots from UEFI");
    assert_has(&project.shell("cmp used before; sgdisk --verify blank"), "No problems found");
}

#[test]
#[ignore = "boots a virtual machine"]
fn a_bios_runs_a_worker_from_memory_that_joins() {
    let (cluster, project) = (Node::container("kimg:lab", &[]), Project::with_shared_store(RECIPE));
    project.run("build --format pxe");
    let host = format!("[hosts.w1]\nmacs = ['{MAC}']\naddress = '10.0.2.50'");
    project.shell(&format!("cp {}.* .", cluster.folder_of("cluster").display()));
    project.write("cluster.toml", project.read("cluster.toml") + &host);
    let _running = std::thread::scope(|scope| {
        let start = || {
            cluster.join_switch();
            let server = serve(&project, "br0 --dhcp");
            let mut machine = Command::new("qemu-system-x86_64");
            let hardware =
                "-accel tcg -cpu Westmere -m 3072 -nodefaults -display none -serial stdio";
            machine.args(hardware.split(' '));
            (server, switch_on(&project, machine, "br0", ""))
        };
        scope.spawn(start).join().unwrap()
    });
    project.await_text("progress", "w1        memory", PATIENCE);
    project.await_text("console", "kimg: ready: done", PATIENCE);
    let place = r#"--overrides={"spec":{"nodeName":"w1"}}"#;
    cluster.kubectl(&format!("run hello --image={BUSYBOX} --restart=Never {place} -- echo hello"));
    cluster.kubectl("wait --for=jsonpath={.status.phase}=Succeeded pod/hello --timeout=600s");
    assert_eq!(cluster.eventually(|| attempt(&mut cluster.kubectl_command("logs hello"))), "hello");
}

#[test]
#[ignore = "boots a virtual machine"]
fn uefi_boots_by_http() {
    let _turn = turn();
    let recipe = "extends = ['kimg:base']\ndebian.packages = ['ipxe']";
    let project = site(recipe, &format!("[hosts.w1]\nmacs = ['{MAC}']\naddress = '192.0.2.20'"));
    let _server = serve(&project, "rack --dhcp");
    let mut machine = qemu::bare_machine(project.folder(), Accelerator::Tcg).unwrap();
    for family in ["IPv4", "IPv6"] {
        machine.args(["-fw_cfg", &format!("name=opt/org.tianocore/{family}PXESupport,string=n")]);
    }
    let _machine = switch_on(&project, machine, "rack", NO_ROM);
    project.await_text("console", "kimg: root: done", PATIENCE);
    assert_has(&project.read("progress"), "netboots from UEFI, by HTTP");
}
