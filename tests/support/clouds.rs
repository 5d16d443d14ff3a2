//! The stand-ins for AWS and Google Cloud that `clouds.py` runs.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::project::Project;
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

pub fn lead_to_stand_ins(project: &mut Project) {
    for (name, value) in [
        ("NO_PROXY", "127.0.0.1"),
        ("AWS_ACCESS_KEY_ID", "id"),
        ("AWS_SECRET_ACCESS_KEY", "secret"),
        ("AWS_SESSION_TOKEN", "session"),
        ("AWS_ENDPOINT_URL", URL),
        ("CLOUDSDK_AUTH_ACCESS_TOKEN", "token"),
        ("STORAGE_EMULATOR_HOST", URL),
        ("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE", &format!("{URL}/compute/")),
    ] {
        project.set_variable(name, value);
    }
}
