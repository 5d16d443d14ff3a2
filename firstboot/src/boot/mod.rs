//! Process 1, until the root is in place and systemd takes over.

mod choose;
mod container;
pub mod disk;
mod initrd;
pub mod medium;
pub mod state;
pub mod table;
mod verity;
mod writable;

use std::convert::Infallible;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use kimg_firstboot::layout::SLOT_SIZE_ARGUMENT;
use nix::mount::MsFlags;

use crate::step::{Reported, step};

pub fn from_initrd(for_systemd: &[&str]) -> ! {
    hand_over(initrd::prepare(), for_systemd)
}

pub fn in_container(for_systemd: &[&str]) -> ! {
    hand_over(step("container", |_| container::prepare()), for_systemd)
}

fn hand_over(prepared: Result<(), Reported>, arguments: &[&str]) -> ! {
    let systemd = |step: &_| -> Result<Infallible> {
        writable::mount_all(step)?;
        Err(Command::new("/usr/lib/systemd/systemd").args(arguments).exec().into())
    };
    let Err(Reported) = prepared.and_then(|()| step("systemd", systemd));
    // If init exits, the kernel's panic scrolls the reason off the screen.
    loop {
        std::thread::park();
    }
}

fn kernel_argument(name: &str) -> Result<String> {
    let command_line = fs_err::read_to_string("/proc/cmdline")?;
    let mut words = command_line.split_whitespace();
    let value = words.find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    Ok(value.with_context(|| format!("the kernel's command line has no {name}"))?.into())
}

pub fn slot_size() -> Result<u64> {
    Ok(kernel_argument(SLOT_SIZE_ARGUMENT)?.parse()?)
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
