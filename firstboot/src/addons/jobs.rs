//! Runs an add-on's Jobs: again when they change, or once and for all.

use anyhow::Result;
use kimg_firstboot::addon::State;
use kimg_firstboot::sha256;
use serde_json::Value;

use super::install::{Installer, annotation};
use super::{prune, readiness};

impl Installer<'_> {
    /// The ledger remembers that it has run, since the Job itself may be deleted.
    pub(super) fn run_job(&self, path: &str, job: &mut Value) -> Result<State> {
        let (key, is_once) = (
            format!("job.{}", hex::encode(&sha256(path)[..8])),
            !annotation(job, "kimg/once").is_null(),
        );
        let digest = hex::encode(&sha256(job["spec"].to_string())[..8]);
        if self.ledger.get(&key).is_some_and(|done| is_once || done == digest) {
            return Ok(State::Ready);
        }
        job["metadata"]["annotations"]["kimg/digest"] = digest.as_str().into();
        job["spec"].as_object_mut().map(|spec| spec.remove("ttlSecondsAfterFinished"));
        let live = self.api.get(path)?.map_or_else(|| self.apply(path, job), Ok)?;
        let (state, is_current) =
            (readiness::of(&live), annotation(&live, "kimg/digest") == &*digest);
        let is_none = |key: &str| live["status"][key].as_u64().unwrap_or_default() == 0;
        let is_idle = is_none("ready")
            && is_none("succeeded")
            && live["status"]["uncountedTerminatedPods"]["succeeded"].is_null();
        match state {
            State::Ready if is_once || is_current => self.ledger.set(&key, Some(&digest))?,
            // A Job cannot be changed, and one that is to run once must not be cut short.
            _ if !is_current && (!is_once || is_idle) => {
                prune::delete(self.api, path)?;
                return Ok(State::Waiting("it to start again".into()));
            }
            _ => {}
        }
        Ok(state)
    }
}
