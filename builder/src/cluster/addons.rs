//! How the add-ons are doing, by the control planes' word.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kimg_firstboot::addon::State;
use kimg_firstboot::config::RoleName;
use kimg_firstboot::progress::printable;

use super::session::Session;
use super::survey::{self, Member};
use crate::problem::Problem;
use crate::progress;

/// A little more than control planes give one.
const LIMIT: Duration = Duration::from_secs(660);
/// An apply fails for a moment while a webhook's pod moves.
const GRACE: Duration = Duration::from_secs(30);

pub type States = BTreeMap<String, State>;

/// For each add-on, the worst that is said. `None` while a control plane has yet to look.
fn states(members: &[Member]) -> Option<States> {
    let control_planes =
        members.iter().filter(|it| it.role == RoleName::ControlPlane && !it.is_retired());
    let mut worst = States::new();
    for status in control_planes.flat_map(|it| &it.status) {
        for (name, state) in status.addons.clone()? {
            let known = worst.entry(name).or_insert(State::Ready);
            *known = state.max(known.clone());
        }
    }
    Some(worst)
}

pub fn complaint(name: &str, state: &State) -> Option<String> {
    let words = match state {
        State::Ready => return None,
        State::Held(nodes) => {
            format!("it stays as it is until these have one image: {}", nodes.join(", "))
        }
        State::Waiting(awaited) => format!("waiting for {awaited}"),
        State::Failed(why) => format!("failed: {why}"),
    };
    Some(printable(&format!("add-on {name}: {words}")))
}

/// The add-ons before a change, which is not to be blamed for what was unwell already.
pub struct Before(States);

impl Before {
    pub fn of(members: &[Member]) -> Self {
        Self(states(members).unwrap_or_default())
    }

    /// Waits until each is applied, and those that were well are ready again. A new one may wait
    /// for another cluster, so it only must not fail.
    pub fn await_recovery(&self, session: &Session) -> Result<()> {
        let mut failing_since = None;
        let states = session.wait("the add-ons", LIMIT, || {
            let members = survey::of_all(session.agents, &[]);
            let Some(states) = states(&members) else {
                return Ok(Err("them to be applied".into()));
            };
            let images = members.iter().flat_map(|it| &it.status).map(|it| it.slots.running.id);
            let has_one_image = BTreeSet::from_iter(images).len() == 1;
            let is_awaited = |(name, state): &(&String, &State)| match (self.0.get(*name), state) {
                (_, State::Ready)
                | (Some(State::Failed(_) | State::Waiting(_)), _)
                | (None, State::Waiting(_)) => false,
                (_, State::Held(_)) => has_one_image,
                _ => true,
            };
            let Some((name, state)) =
                states.iter().filter(is_awaited).max_by_key(|(_, state)| *state)
            else {
                return Ok(Ok(states));
            };
            let complaint = complaint(name, state).unwrap_or_default();
            failing_since =
                matches!(state, State::Failed(_)).then(|| failing_since.unwrap_or(Instant::now()));
            let failed =
                Problem::new(&complaint).hint("correct it in the recipe or the cluster file");
            ensure!(failing_since.is_none_or(|since| since.elapsed() < GRACE), failed);
            Ok(Err(complaint))
        })?;
        states.iter().filter_map(|(name, state)| complaint(name, state)).for_each(progress::note);
        Ok(())
    }
}
