//! The components, as systemd services.
//!
//! Their units are fixed files that run `kimg-firstboot exec COMPONENT`. Arguments thus never pass
//! through systemd's quoting, and no reload is needed.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use kimg_firstboot::config::Component;
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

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
    /// Of all that the component reads as it starts.
    pub digest: String,
}

/// Holds the digest with which the component last started.
fn start_file(component: &str) -> String {
    format!("/run/kimg/arguments/{component}.started")
}

pub fn set_invocation(component: Component, invocation: &Invocation) -> Result<()> {
    let name = component.to_string();
    system::write(arguments_file(&name), serde_json::to_vec(invocation)?, PRIVATE)?;
    if system::read_if_present(start_file(&name))?
        .is_some_and(|it| it != invocation.digest.as_bytes())
    {
        eprintln!("restarting {component}, whose settings have changed");
        // One that fails to start is reported by the step that waits for it.
        let _ = systemctl(&["try-restart"], &[component]);
    }
    Ok(())
}

pub fn started_at(component: Component) -> Result<OffsetDateTime> {
    Ok(fs_err::metadata(start_file(&component.to_string()))?.modified()?.into())
}

pub fn exec(component: &str) -> Result<!> {
    let Invocation { program, arguments, environment, digest } =
        serde_json::from_slice(&fs_err::read(arguments_file(component))?)?;
    // A full /run must not keep the component down.
    let _ = system::write(start_file(component), digest, PRIVATE);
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

pub fn start_and_wait(component: Component) -> Result<()> {
    systemctl(&["start"], &[component]).map(drop)
}

/// For those that may hang as they stop, with nothing left to save.
pub fn kill(components: &[Component]) -> Result<()> {
    systemctl(&["stop", "--no-block"], components)?;
    let _some_may_be_gone = systemctl(&["kill", "--signal=KILL"], components);
    systemctl(&["stop"], components).map(drop)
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

/// The first that has not been up for some seconds.
pub fn first_unsteady(components: &[Component]) -> Result<Option<Component>> {
    let is_young = |component: &Component| {
        let age = started_at(*component).map(|start| (OffsetDateTime::now_utc() - start).abs());
        !age.is_ok_and(|age| age > Duration::from_secs(3))
    };
    Ok(first_stopped(components)?.or(components.iter().copied().find(is_young)))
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
