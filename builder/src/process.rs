//! Child processes that cannot outlive kimg.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

/// A command that the kernel kills when the thread that spawned it ends, even by `kill -9`.
pub fn tethered(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "--"]).arg(program);
    command
}

/// A tethered command that Ctrl-C does not reach, since kimg's own command may just catch it.
pub fn background(program: &str) -> Command {
    let mut command = tethered(program);
    command.process_group(0).stdin(Stdio::null());
    command
}
