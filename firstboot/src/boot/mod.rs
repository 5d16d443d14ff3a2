//! Process 1, until the root is in place and systemd takes over.

mod accounts;
mod choose;
mod container;
pub mod disk;
mod initrd;
pub mod medium;
pub mod reset;
pub mod state;
pub mod table;
mod verity;
mod writable;

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use kimg_firstboot::layout::SLOT_SIZE_ARGUMENT;
use nix::mount::MsFlags;

pub use self::writable::overridden_files;
use crate::slots::watchdog;
use crate::step::{Reported, step};
use crate::system;

/// How long a trial may take to get as far as systemd.
const PATIENCE: Duration = Duration::from_secs(300);

pub fn from_initrd(for_systemd: &[&str]) -> ! {
    std::thread::spawn(|| {
        std::thread::sleep(PATIENCE);
        watchdog::give_up_if_on_trial();
    });
    hand_over(initrd::prepare(), for_systemd)
}

pub fn in_container(for_systemd: &[&str]) -> ! {
    hand_over(step("container", |_| container::prepare(for_systemd)), for_systemd)
}

fn hand_over(prepared: Result<(), Reported>, arguments: &[&str]) -> ! {
    let systemd = |step: &_| -> Result<!> {
        reset::carry_out(step)?;
        writable::mount_all(step)?;
        watchdog::start_if_on_trial()?;
        Err(Command::new("/usr/lib/systemd/systemd").args(arguments).exec().into())
    };
    let Err(Reported) = prepared.and_then(|()| step("systemd", systemd));
    watchdog::give_up_if_on_trial();
    // If init exits, the kernel's panic scrolls the reason off the screen.
    loop {
        std::thread::park();
    }
}

pub fn slot_size() -> Result<u64> {
    Ok(system::kernel_argument(SLOT_SIZE_ARGUMENT)?.parse()?)
}

fn mount(kind: &str, source: &str, target: &str, flags: MsFlags, options: &str) -> Result<()> {
    fs_err::create_dir_all(target)?;
    nix::mount::mount(Some(source), target, Some(kind), flags, Some(options))
        .with_context(|| format!("cannot mount {source} on {target}"))
}

/// Binds, moves or changes a mount that exists, as `flags` says.
fn remount(source: &str, target: &str, flags: MsFlags) -> Result<()> {
    nix::mount::mount(Some(source), target, None::<&str>, flags, None::<&str>)
        .with_context(|| format!("cannot attach {source} to {target}"))
}
