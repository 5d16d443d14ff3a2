//! The components, as systemd services.
//!
//! Their units are fixed files that run `kimg-firstboot exec COMPONENT`. Arguments thus never pass
//! through systemd's quoting, and no reload is needed.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use kimg_firstboot::config::Component;
use serde::{Deserialize, Serialize};

use crate::step::{Poll, Step};
use crate::system::{self, PRIVATE};

/// Enough for a control plane under software emulation. The agent then reports, and tries again.
const PATIENCE: Duration = Duration::from_secs(600);

fn arguments_file(component: &str) -> String {
    format!("/run/kimg/arguments/{component}.json")
}

#[derive(Serialize, Deserialize)]
pub struct Invocation {
    pub program: String,
    pub arguments: Vec<String>,
    pub environment: BTreeMap<String, String>,
}

pub fn set_invocation(component: Component, invocation: &Invocation) -> Result<()> {
    system::write(arguments_file(&component.to_string()), serde_json::to_vec(invocation)?, PRIVATE)
}

pub fn exec(component: &str) -> Result<Infallible> {
    let Invocation { program, arguments, environment } =
        serde_json::from_slice(&fs_err::read(arguments_file(component))?)?;
    Err(Command::new(program).args(arguments).envs(environment).exec())
        .context(format!("cannot run {component}"))
}

fn systemctl(arguments: &[&str], components: &[Component]) -> Result<String> {
    let units: Vec<_> = components.iter().map(|name| format!("{name}.service")).collect();
    let units = units.iter().map(String::as_str);
    system::run("systemctl", &arguments.iter().copied().chain(units).collect::<Vec<_>>())
}

pub fn start(components: &[Component]) -> Result<()> {
    systemctl(&["start", "--no-block"], components).map(drop)
}

pub fn restart_if_running(components: &[Component]) -> Result<()> {
    systemctl(&["try-restart", "--no-block"], components).map(drop)
}

pub fn stop(component: Component) -> Result<()> {
    systemctl(&["stop"], &[component]).map(drop)
}

/// Waits for something that `component` should bring about. Fails, with a log, if that takes too
/// long or any component keeps exiting.
pub fn wait_for<T>(
    step: &Step,
    component: Component,
    mut ask: impl FnMut() -> Result<Poll<T>>,
) -> Result<T> {
    let began = Instant::now();
    let mut checked = began;
    step.wait(|| {
        let answer = ask()?;
        if let Poll::Pending(awaited) = &answer {
            if began.elapsed() > PATIENCE {
                show_log(step, component)?;
                bail!("waited {} minutes for {awaited}", PATIENCE.as_secs() / 60);
            }
            // Each check costs a process, so a boot that goes well should see few.
            if checked.elapsed() > Duration::from_secs(2) {
                check_all(step)?;
                checked = Instant::now();
            }
        }
        Ok(answer)
    })
}

fn check_all(step: &Step) -> Result<()> {
    let states = systemctl(&["show", "--property=NRestarts,SubState"], &Component::SERVICES)?;
    for (component, state) in Component::SERVICES.into_iter().zip(states.split("\n\n")) {
        if keeps_exiting(state) {
            show_log(step, component)?;
            bail!("{component} keeps exiting");
        }
    }
    Ok(())
}

fn keeps_exiting(state: &str) -> bool {
    let property = |name| state.lines().find_map(|line| line.strip_prefix(name));
    let restarts = property("NRestarts=").and_then(|count| count.parse::<u32>().ok());
    restarts >= Some(2) && property("SubState=").is_some_and(|s| s.starts_with("auto-restart"))
}

fn show_log(step: &Step, component: Component) -> Result<()> {
    step.log(&read_journal(&format!("_SYSTEMD_UNIT={component}.service"), 20, "cat")?);
    Ok(())
}

/// The end of a component's journal for this boot, or of the agent's.
pub fn journal(component: Option<Component>, lines: u32) -> Result<String> {
    let unit = component.map_or("kimg-firstboot".into(), |component| component.to_string());
    read_journal(&format!("--unit={unit}.service"), lines, "short-iso")
}

fn read_journal(filter: &str, lines: u32, format: &str) -> Result<String> {
    system::run(
        "journalctl",
        &["--boot", "--lines", &lines.to_string(), "--output", format, filter],
    )
}

pub fn first_stopped(components: &[Component]) -> Result<Option<Component>> {
    let states = systemctl(&["show", "--value", "--property=SubState"], components)?;
    let mut states = components.iter().zip(states.split_whitespace());
    Ok(states.find(|(_, state)| *state != "running").map(|(component, _)| *component))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_exit_is_forgiven_and_so_is_a_recovery() {
        assert!(!keeps_exiting("NRestarts=0\nSubState=auto-restart"));
        assert!(!keeps_exiting("NRestarts=9\nSubState=running"));
        assert!(keeps_exiting("NRestarts=2\nSubState=auto-restart"));
    }
}
