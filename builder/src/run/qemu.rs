//! A node as a UEFI virtual machine.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::Sender;

use anyhow::{Context, Result};
use kimg_firstboot::config::API_PORT;
use kimg_firstboot::remote;

use super::console::relay;
use super::doors::{self, Doors};
use super::lab::{IPV6_NETWORK, Lab};
use super::process::{Supervisor, require};
use super::timeline::Message;
use crate::problem::Problem;
use crate::process::background;

const QEMU: &str = "qemu-system-x86_64";

/// What the disk has beyond room for two roots. It takes no space until it is written.
const FREE_SPACE: u64 = 32 << 30;

/// OVMF's code and its blank variables, where Debian, Fedora and Arch put them.
const FIRMWARE: [(&str, &str); 3] = [
    ("/usr/share/OVMF/OVMF_CODE_4M.fd", "/usr/share/OVMF/OVMF_VARS_4M.fd"),
    ("/usr/share/edk2/ovmf/OVMF_CODE.fd", "/usr/share/edk2/ovmf/OVMF_VARS.fd"),
    ("/usr/share/edk2/x64/OVMF_CODE.4m.fd", "/usr/share/edk2/x64/OVMF_VARS.4m.fd"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Accelerator {
    Kvm,
    /// Software emulation
    Tcg,
}

pub(super) fn may_use_kvm() -> bool {
    std::fs::File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

/// A machine with its serial console on stdout, and as yet no disk and no network.
pub fn bare_machine(folder: &Path, accelerator: Accelerator) -> Result<Command> {
    require(&[(QEMU, "qemu-system-x86")])?;
    let firmware = FIRMWARE.into_iter().find(|(code, _)| Path::new(code).exists());
    let (code, variables) = firmware.with_context(|| {
        Problem::new("QEMU has no UEFI firmware").hint("install OVMF (on Debian, the package ovmf)")
    })?;
    writable_copy(Path::new(variables), &folder.join("variables.fd"))?;

    // Paths are relative, so that no comma in a folder's name can be read as an option's end.
    let mut qemu = background(QEMU);
    qemu.current_dir(folder);
    qemu.args(match accelerator {
        Accelerator::Kvm => ["-accel", "kvm", "-cpu", "host"],
        // Newer models have vector instructions, which are slower to emulate than to do without.
        Accelerator::Tcg => ["-accel", "tcg,thread=multi", "-cpu", "Westmere"],
    });
    qemu.args("-machine q35 -smp 2 -m 3072 -nodefaults -display none -serial stdio".split(' '));
    qemu.args(["-device", "virtio-rng-pci"]);
    qemu.args(["-drive", &format!("if=pflash,format=raw,readonly=on,file={code}")]);
    qemu.args(["-drive", "if=pflash,format=raw,file=variables.fd"]);
    Ok(qemu)
}

/// It boots from the first of `disks`, which are raw files in `folder`. `folder/seed` becomes its
/// NoCloud volume.
pub fn machine(folder: &Path, disks: &[&str], accelerator: Accelerator) -> Result<Command> {
    let mut qemu = bare_machine(folder, accelerator)?;
    for (index, disk) in disks.iter().enumerate() {
        let drive = format!("if=none,id=disk{index},format=raw,discard=unmap,file={disk}");
        let device = format!("virtio-blk-pci,drive=disk{index},bootindex={index}");
        qemu.args(["-drive", &drive, "-device", &device]);
    }
    qemu.args(["-drive", "if=none,id=seed,driver=vvfat,dir=seed,label=cidata,readonly=on"]);
    qemu.args(["-device", "virtio-blk-pci,drive=seed"]);
    Ok(qemu)
}

fn writable_copy(from: &Path, to: &Path) -> Result<u64> {
    let size = fs_err::copy(from, to)?;
    fs_err::set_permissions(to, Permissions::from_mode(0o600))?;
    Ok(size)
}

/// Where on the host's loopback QEMU listens for its machine.
#[derive(Clone, Copy)]
pub(super) struct Ports {
    api: u16,
    agent: u16,
}

impl Ports {
    pub fn behind(Doors { apis, agents }: Doors) -> Result<Self> {
        let api = apis.into_iter().next().map_or_else(doors::listen, |(door, _)| Ok(door))?;
        let agent = doors::listen()?.local_addr()?;
        std::thread::spawn(move || doors::lead_to_agents(&agents, |_| Ok(agent)));
        Ok(Self { api: api.local_addr()?.port(), agent: agent.port() })
    }
}

pub(super) fn start(
    raw: &Path,
    lab: &Lab,
    ports: Ports,
    accelerator: Accelerator,
    internet: bool,
    sender: Sender<Message>,
) -> Result<Supervisor> {
    let node = &lab.nodes[0];
    let mut qemu = machine(&node.folder, &["disk.raw"], accelerator)?;
    let disk = node.folder.join("disk.raw");
    let size = writable_copy(raw, &disk)?;
    fs_err::OpenOptions::new().write(true).open(&disk)?.set_len(4 * size + FREE_SPACE)?;

    let restrict = if internet { "off" } else { "on" };
    let forward = |(from, to)| format!("hostfwd=tcp:127.0.0.1:{from}-{}:{to}", node.address);
    let forwards = [(ports.api, API_PORT), (ports.agent, remote::PORT)].map(forward).join(",");
    let ipv6 = node.address6.map_or("ipv6=off".into(), |_| format!("ipv6-net={IPV6_NETWORK}/64"));
    qemu.args(["-netdev", &format!("user,id=net,{ipv6},restrict={restrict},{forwards}")]);
    qemu.args([
        "-device",
        &format!("virtio-net-pci,netdev=net,romfile=,mac={}", node.mac_address()),
    ]);

    let (console, output) = std::io::pipe()?;
    qemu.stdout(output.try_clone()?).stderr(output);
    let relay = relay(node, console, sender.clone());
    Ok(Supervisor::spawn(node, sender, move |stop| {
        let end = stop.or_exit_of(&mut qemu.spawn()?)?;
        drop(qemu);
        let _ = relay.join();
        Ok(end)
    }))
}
