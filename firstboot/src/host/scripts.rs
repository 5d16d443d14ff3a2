//! User-data's scripts and commands.
//!
//! Each runs as a service, so it outlives a restart of the agent and runs at most once in a boot.

use anyhow::{Result, ensure};
use kimg_firstboot::config::cloud::Hidden;

use crate::step::{Poll, Step};
use crate::system::{self, PRIVATE};

const FOLDER: &str = "/run/kimg/scripts";

/// Not the journal, since a script can print what it holds.
const LOG: &str = "/var/log/kimg-scripts.log";

pub fn run(step: &Step, name: &str, script: &Hidden, instance_id: &str) -> Result<()> {
    system::write(format!("{FOLDER}/{name}"), &script.0, 0o700)?;
    system::write(format!("{FOLDER}/environment"), variable("INSTANCE_ID", instance_id), PRIVATE)?;
    let unit = format!("kimg-script@{name}.service");
    system::run("systemctl", &["start", "--no-block", &unit])?;
    let property = |name| system::run("systemctl", &["show", "-P", name, &unit]);
    step.wait(|| {
        Ok(match property("ActiveState")?.trim() {
            "active" | "failed" => Poll::Ready(()),
            _ => Poll::Pending(format!("a script of the user-data to end ({unit}; see {LOG})")),
        })
    })?;
    let status = property("ExecMainStatus")?;
    ensure!(status.trim() == "0", "it ended with status {}; see {LOG}", status.trim());
    Ok(())
}

/// A line of an `EnvironmentFile`.
fn variable(name: &str, value: &str) -> String {
    let escaped = ['\\', '"', '$', '`']
        .iter()
        .fold(value.to_owned(), |text, special| text.replace(*special, &format!("\\{special}")));
    format!("{name}=\"{escaped}\"\n")
}
