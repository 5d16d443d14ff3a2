//! `kimg run`: boots a throw-away cluster, runs a command against it, and leaves nothing behind.

mod command;
pub mod console;
mod container;
mod doors;
mod firmware;
mod lab;
mod plot;
mod process;
pub mod qemu;
mod scratch;
mod switch;
mod timeline;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::Result;
use kimg_firstboot::layout::KUBELET;
use nix::sys::signal::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use self::doors::Doors;
use self::lab::Lab;
use self::process::Supervisor;
use self::qemu::Accelerator;
use self::scratch::Scratch;
use self::timeline::{Interrupted, Message, Timeline};

/// With KVM working, the firmware and the kernel need a small part of this.
const KVM_TRIAL: Duration = Duration::from_secs(12);

#[derive(Debug, clap::Args)]
pub struct Args {
    pub recipe: PathBuf,
    /// Boot in a container, which is much faster and needs root, rather than under QEMU
    #[arg(long)]
    pub container: bool,
    /// 1, 3 or 5, or up to 9 beside --etcd. More than one node needs --container
    #[arg(long, value_name = "N", default_value_t = 1, requires = "container", value_parser = clap::value_parser!(u8).range(1..=9))]
    control_planes: u8,
    #[arg(long, value_name = "N", default_value_t = 0, requires = "container", value_parser = clap::value_parser!(u8).range(..=100))]
    workers: u8,
    /// How many nodes run etcd alone: 1, 3 or 5 [default: the control planes run it]
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true, requires = "container", value_parser = clap::value_parser!(u8).range(..=5))]
    etcd: u8,
    /// Leave this node, such as cp2 or w1, switched off until its file `off` is removed
    #[arg(long, value_name = "NODE", requires = "container")]
    off: Vec<String>,
    /// Take the cluster's settings from this file, or boot each cluster of this fleet. Addresses and secrets are not used
    #[arg(long, value_name = "FILE")]
    cluster: Option<PathBuf>,
    /// Give every node this cloud-config. If it has no `kimg:` key, one is added
    #[arg(long, value_name = "FILE")]
    user_data: Option<PathBuf>,
    /// Give the nodes a route out
    #[arg(long)]
    internet: bool,
    /// How QEMU runs the machine [default: KVM if it works here]
    #[arg(long, env = "KIMG_ACCEL")]
    accel: Option<Accelerator>,
    /// Show all that the nodes write to their consoles
    #[arg(long)]
    console: bool,
    /// Give up if a node is not ready after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 1200)]
    timeout: u32,
    /// What to run once the nodes are ready [default: your shell]
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// The built recipe, in the form that [`Args::container`] asks for. It is only read.
pub enum Image {
    Root(PathBuf),
    Disk { raw: PathBuf, kubectl: Option<PathBuf> },
}

impl Image {
    /// `None` for an image without Kubernetes.
    fn kubectl(&self) -> Option<PathBuf> {
        match self {
            Self::Root(root) => {
                root.join(&KUBELET[1..]).exists().then(|| root.join("usr/bin/kubectl"))
            }
            Self::Disk { kubectl, .. } => kubectl.clone(),
        }
    }
}

pub fn run(args: &Args, image: &Image) -> Result<ExitCode> {
    match boot_and_run(args, image) {
        Err(error) => Ok(exit_code_for_signal(error.downcast::<Interrupted>()?.0 as i32)),
        code => code,
    }
}

fn boot_and_run(args: &Args, image: &Image) -> Result<ExitCode> {
    let (sender, receiver) = mpsc::channel();
    forward_signals(sender.clone())?;
    let scratch = Scratch::new()?;
    let mut doors = Doors { apis: Vec::new(), agents: doors::listen()? };
    let lab = Lab::new(args, scratch.path(), &mut doors, image.kubectl())?;
    let mut timeline = Timeline::new(receiver, &lab.nodes, args.console);

    let _nodes = match image {
        Image::Root(root) => container::start(root, &lab, doors, args.internet, &sender)?,
        Image::Disk { raw, .. } => {
            let ports = qemu::Ports::behind(doors)?;
            let start = |accel| qemu::start(raw, &lab, ports, accel, args.internet, sender.clone());
            vec![start_machine(args.accel, &mut timeline, start)?]
        }
    };
    timeline.until_ready(Duration::from_secs(args.timeout.into()))?;
    command::run(&args.command, &lab.environment, sender, &mut timeline)
}

/// On some hosts KVM opens but cannot run a kernel, so the only test of it is a boot.
fn start_machine(
    wanted: Option<Accelerator>,
    timeline: &mut Timeline,
    start: impl Fn(Accelerator) -> Result<Supervisor>,
) -> Result<Supervisor> {
    if wanted.is_none() && qemu::may_use_kvm() {
        let machine = start(Accelerator::Kvm)?;
        if timeline.hears_agent_within(KVM_TRIAL)? {
            return Ok(machine);
        }
        timeline.say("KVM cannot boot the image here, so the machine is emulated");
    }
    start(wanted.unwrap_or(Accelerator::Tcg))
}

fn forward_signals(sender: Sender<Message>) -> Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    std::thread::spawn(move || {
        let mut signals = signals.forever().flat_map(Signal::try_from);
        signals.try_for_each(|signal| sender.send(Message::Signal(signal)))
    });
    Ok(())
}

/// As a shell reports it.
fn exit_code_for_signal(signal: i32) -> ExitCode {
    ExitCode::from(128 + signal as u8)
}
