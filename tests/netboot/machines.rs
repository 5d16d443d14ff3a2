//! Machines that netboot, in QEMU.

use std::fs::File;
use std::process::{Command, Stdio};
use std::time::Duration;

use kimg::run::qemu::{self, Accelerator};
use kimg_tests::node::turn;
use kimg_tests::project::Project;
use kimg_tests::{Running, assert_has};

use crate::{await_text, serve, site};

const RECIPE: &str = "extends = ['kimg:lab', 'kimg:metal']";
const MAC: &str = "52:54:00:00:00:0a";
const PATIENCE: Duration = Duration::from_secs(1500);

/// Leaves out QEMU's own iPXE, so that the firmware's PXE is used.
const NO_ROM: &str = ",romfile=";

fn switch_on(project: &Project, mut machine: Command, rom: &str) -> Running {
    project
        .shell("ip link show tap0 || ip tuntap add tap0 mode tap; ip link set tap0 master rack up");
    machine.args(["-netdev", "tap,id=net,ifname=tap0,script=no", "-device"]);
    machine.arg(format!("virtio-net-pci,netdev=net,mac={MAC},bootindex=9{rom}"));
    let console = File::create(project.path("console")).unwrap();
    Running::start(machine.stdin(Stdio::null()).stdout(console))
}

/// The site's DHCP server, which knows nothing of netbooting. It is on another port of the switch.
fn dnsmasq(project: &Project) -> Running {
    let plug_in = format!(
        "ip link add rack1 type veth peer port netns /proc/{}/task/{}/ns/net
        ip address add 192.0.2.2/24 dev rack1; ip link set rack1 up
        exec dnsmasq --keep-in-foreground --conf-file --pid-file --port 0 --leasefile-ro --no-ping \
            --dhcp-option 3 --dhcp-range 192.0.2.0,static --dhcp-host {MAC},192.0.2.11",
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
    let _servers = (dnsmasq(&project), serve(&project, ""));
    let machine = || {
        let machine = qemu::machine(project.folder(), &["used", "blank"], Accelerator::Tcg);
        switch_on(&project, machine.unwrap(), NO_ROM)
    };

    let first = machine();
    await_text(&project, "console", "install: note: writing /dev/vdb", PATIENCE);
    project.shell(
        "for _ in {1..600}; do test $(stat -c %b blank) = 0 || exit 0; sleep 0.1; done; false",
    );
    drop(first);
    let _second = machine();
    await_text(&project, "console", "install: note: writing /dev/vdb", PATIENCE);
    await_text(&project, "console", "kimg: ready: done", PATIENCE);
    await_text(&project, "progress", "cp1       ready", PATIENCE);
    assert_has(&project.read("progress"), "netboots from UEFI");
    assert_has(&project.shell("cmp used before; sgdisk --verify blank"), "No problems found");
}

#[test]
#[ignore = "boots a virtual machine"]
fn a_bios_runs_a_worker_from_memory() {
    let _turn = turn();
    let project = site(RECIPE, &format!("[hosts.w1]\nmacs = ['{MAC}']\naddress = '192.0.2.20'"));
    let _server = serve(&project, "--dhcp");
    let mut machine = Command::new("qemu-system-x86_64");
    machine.args(
        "-accel tcg -cpu Westmere -m 3072 -nodefaults -display none -serial stdio".split(' '),
    );
    let _machine = switch_on(&project, machine, "");
    await_text(&project, "console", "joining: waiting: an API server", PATIENCE);
    await_text(&project, "progress", "w1        memory", PATIENCE);
}
