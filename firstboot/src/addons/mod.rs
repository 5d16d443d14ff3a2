//! Keeps the cluster's add-ons as this image and the settings have them.
//!
//! Every control plane does this, with no leader: the ledger lets only those act that would do the same.

mod choose;
mod discovery;
mod install;
mod jobs;
mod ledger;
mod pods;
mod prune;
mod readiness;
mod secrets;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use kimg_firstboot::addon::{INDEX, Index, State};
use serde_json::json;

use self::choose::Chosen;
use self::install::Installer;
use self::ledger::Ledger;
use crate::api::Api;
use crate::kube::nodes;
use crate::node::Node;
use crate::step::Poll;
use crate::{edition, system};

const APPLY_AGAIN: Duration = Duration::from_secs(600);
const PATIENCE: Duration = Duration::from_secs(600);

/// Each takes over from another image's by itself.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Network,
    Rest,
}

impl Stage {
    pub const ALL: [Self; 2] = [Self::Network, Self::Rest];
}

pub fn index() -> Result<Index> {
    Ok(system::load(INDEX)?.unwrap_or_default())
}

/// Tells control planes which add-ons, and so which container images, this node has. An image on
/// trial goes only as far as the network, which it needs in order to pass.
pub fn announce(api: &Api, node: &Node, last: Stage) -> Poll<()> {
    let sets = node.addons.sets[..=last as usize].join(" ");
    let patch = json!({ "metadata": { "annotations": { "kimg/addons": sets } } });
    match api.write("PATCH", &format!("{}/{}", nodes::PATH, node.name), &patch) {
        Ok(_) => Poll::Ready(()),
        Err(error) => Poll::Pending(format!("the API to have this Node ({error:#})")),
    }
}

#[derive(Default)]
pub struct Addons {
    /// Held for a whole pass.
    progress: Mutex<BTreeMap<String, Progress>>,
    states: Mutex<[Option<BTreeMap<String, State>>; 2]>,
}

#[derive(Default)]
struct Progress {
    applied: Option<Instant>,
    unready_since: Option<Instant>,
}

impl Addons {
    /// `None` until both stages have been seen to under this node's settings.
    pub fn states(&self) -> Option<BTreeMap<String, State>> {
        let [network, rest] = self.states.lock().unwrap().clone();
        Some(network?.into_iter().chain(rest?).collect())
    }

    pub fn is_settled(&self) -> bool {
        self.states().is_some_and(|states| states.values().all(|state| *state == State::Ready))
    }

    /// Takes each add-on of the stage as far as it can go without waiting.
    pub fn pass(&self, api: &Api, node: &Node, stage: Stage) -> Result<()> {
        let mut progress = self.progress.lock().unwrap();
        let ledger = Ledger::read(api, stage)?;
        // Settings on trial may be what mends the network.
        if edition::is_on_trial() && stage == Stage::Rest
            || ledger.revision() > node.config.cluster.revision
        {
            self.states.lock().unwrap()[stage as usize] = None;
            return Ok(());
        }
        let chosen = choose::of_stage(node, stage);
        let holders = ledger.take_over(node)?;
        let mut states = BTreeMap::new();
        if !holders.is_empty() {
            states
                .extend(chosen.into_iter().map(|it| (it.addon.name, State::Held(holders.clone()))));
        } else {
            let earlier = self.states.lock().unwrap()[0].clone().filter(|_| stage == Stage::Rest);
            let (earlier, mut installer) =
                (earlier.unwrap_or_default(), Installer::new(api, node, ledger));
            for addon in &chosen {
                let is_ready = |name| states.get(name).or(earlier.get(name)) == Some(&State::Ready);
                let blocker = addon.addon.after.iter().find(|name| !is_ready(*name));
                let progress = progress.entry(addon.addon.name.clone()).or_default();
                let state = progress.advance(&mut installer, addon, blocker);
                states.insert(addon.addon.name.clone(), state);
            }
            if !edition::is_on_trial() {
                states.extend(installer.prune(&chosen));
            }
        }
        self.states.lock().unwrap()[stage as usize] = Some(states);
        Ok(())
    }
}

impl Progress {
    fn advance(
        &mut self,
        installer: &mut Installer,
        addon: &Chosen,
        blocker: Option<&String>,
    ) -> State {
        let is_due = self.applied.is_none_or(|at| at.elapsed() > APPLY_AGAIN);
        let outcome = installer.install(addon, is_due, blocker.filter(|_| self.applied.is_none()));
        let (state, is_whole) =
            outcome.unwrap_or_else(|error| (State::Failed(format!("{error:#}")), false));
        if !is_whole {
            self.applied = self.applied.and(Instant::now().checked_sub(APPLY_AGAIN));
        } else if is_due {
            self.applied = Some(Instant::now());
        }
        let since = *self.unready_since.get_or_insert_with(Instant::now);
        self.unready_since.take_if(|_| state == State::Ready);
        match state {
            State::Waiting(awaited) if since.elapsed() > PATIENCE => {
                State::Failed(format!("still waiting for {awaited}"))
            }
            state => state,
        }
    }
}
