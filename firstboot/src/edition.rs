//! Moves a running node to another edition of its config: the agent notes it, and starts over.
//!
//! The note is in memory. So an edition on trial is gone after a reboot, as it is after its time.

use std::time::Duration;

use anyhow::Result;
use kimg_firstboot::config::{Edition, NodeConfig, Span};
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::system::{self, PRIVATE};

const NOTE: &str = "/run/kimg/edition.json";
const REVERTED: &str = "/run/kimg/edition.reverted";

#[derive(Serialize, Deserialize)]
pub struct Note {
    pub edition: Edition,
    /// For one on trial, as [`uptime`] counts.
    pub deadline: Option<Duration>,
}

pub fn uptime() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).expect("every kernel has this clock").into()
}

pub fn noted() -> Result<Option<Note>> {
    system::load(NOTE)
}

pub fn is_on_trial() -> bool {
    noted().is_ok_and(|note| note.is_some_and(|note| note.deadline.is_some()))
}

/// It takes effect when the agent next starts. Gives the config that the node will then have.
pub fn note(config: &NodeConfig, edition: Edition, trial: Option<Span>) -> Result<NodeConfig> {
    let adopted = config.adopting(&edition)?;
    let note = Note { edition, deadline: trial.map(|span| uptime() + span.duration()) };
    system::remove(REVERTED)?;
    system::write(NOTE, serde_json::to_vec(&note)?, PRIVATE).map(|()| adopted)
}

/// Starts over with whatever of `theirs` is newer, if anything is.
pub fn catch_up(config: &NodeConfig, theirs: impl IntoIterator<Item = Edition>) -> Result<()> {
    // What was just found wanting must not come back without a trial.
    if is_on_trial() || why_reverted()?.is_some() {
        return Ok(());
    }
    let own = config.edition();
    let Some(newer) = theirs.into_iter().find_map(|it| own.caught_up_with(&it)) else {
        return Ok(());
    };
    eprintln!("the cluster has moved on to revision {}, or new keys", newer.settings.revision);
    note(config, newer, None)?;
    match system::restart_agent()? {}
}

pub fn revert(why: &str) -> Result<!> {
    eprintln!("going back to the last settings: {why}");
    system::write(REVERTED, why, PRIVATE)?;
    system::remove(NOTE)?;
    system::restart_agent()
}

pub fn why_reverted() -> Result<Option<String>> {
    Ok(system::read_if_present(REVERTED)?.map(String::from_utf8_lossy_owned))
}
