//! Work that is done once for each instance id, however often the agent is interrupted.

use std::path::{Path, PathBuf};

use anyhow::Result;
use kimg_firstboot::sha256;
use serde::Serialize;

use crate::system::{self, PRIVATE};

/// Holds a file for each finished task. `kimg-script@.service` knows it too.
const FOLDER: &str = "/var/lib/kimg/done.v1";

pub struct Once(String);

impl Once {
    pub fn for_instance(id: &str) -> Self {
        Self(hex::encode(&sha256(id)[..8]))
    }

    pub fn name(&self, task: &str) -> String {
        format!("{}-{task}", self.0)
    }

    fn path(&self, task: &str) -> PathBuf {
        Path::new(FOLDER).join(self.name(task))
    }

    /// `work` must bear being repeated, and have its results on disk when it returns.
    pub fn run(&self, task: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.remember(task, || work().map(|()| Vec::new())).map(drop)
    }

    /// The same, and again whenever `inputs` are not what they were the last time.
    pub fn run_for(
        &self,
        task: &str,
        inputs: &impl Serialize,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let inputs = sha256(serde_json::to_string(inputs)?);
        if system::read_if_present(self.path(task))?.is_some_and(|last| last != inputs) {
            system::remove(self.path(task))?;
        }
        self.remember(task, || work().map(|()| inputs.into())).map(drop)
    }

    /// What `find` returned the first time.
    pub fn remember(&self, task: &str, find: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        if let Some(found) = system::read_if_present(self.path(task))? {
            return Ok(found);
        }
        fs_err::create_dir_all(FOLDER)?;
        let found = find()?;
        system::write_durably(self.path(task), &found, PRIVATE)?;
        Ok(found)
    }

    /// Puts on disk what other programs wrote to the node's state.
    pub fn flush(&self) -> Result<()> {
        Ok(nix::unistd::syncfs(std::fs::File::open(FOLDER)?)?)
    }
}
