//! Where the files that a recipe names really are.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{LocalPath, builtin};
use crate::digest::Digest;

pub enum Home {
    /// Relative paths start here, and built-in files are this kimg's.
    Folder(PathBuf),
    /// A bundle has a copy of each, built-in or not, under the name that the recipe has for it.
    Copies(BTreeMap<String, PathBuf>),
}

impl Home {
    pub fn locate(&self, named: &LocalPath) -> Result<LocalPath> {
        Ok(match (self, named) {
            (Self::Folder(folder), LocalPath::Disk(path)) => LocalPath::Disk(folder.join(path)),
            (Self::Folder(_), LocalPath::Builtin(_)) => named.clone(),
            (Self::Copies(copies), _) => {
                let copy = copies.get(&named.to_string()).cloned();
                LocalPath::Disk(copy.with_context(|| format!("the bundle lacks {named}"))?)
            }
        })
    }

    pub fn agent_digest(&self) -> Result<Digest> {
        Ok(match self.locate(&LocalPath::Builtin(builtin::AGENT.to_owned()))? {
            LocalPath::Disk(copy) => Digest::of_file(&copy)?,
            LocalPath::Builtin(_) => builtin::agent_digest(),
        })
    }
}
