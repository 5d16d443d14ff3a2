//! The stand-ins for AWS and Google Cloud that `clouds.py` runs.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::{Running, target_folder, workspace};

pub const URL: &str = "http://127.0.0.1:8999";

/// `launcher` runs its arguments in a network that is the test's own.
pub fn start(mut launcher: Command) -> Running {
    launcher.arg(target_folder().join("tools/python/bin/python"));
    launcher.arg(workspace().join("tests/support/clouds.py"));
    let launcher = launcher.env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false").stdout(Stdio::piped());
    let mut servers = Running::start(launcher);
    BufReader::new(servers.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    servers
}
