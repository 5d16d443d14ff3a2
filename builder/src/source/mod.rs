//! Everything that reaches outside the machine: pinning a recipe's inputs, and fetching them.

mod apt;
mod apt_sources;
mod checksums;
mod client;
mod conda;
mod fetch;
mod http;
mod resolve;

use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
pub use resolve::Locking;

use crate::problem::Problem;
use crate::recipe::Recipe;
use crate::site::Site;
use crate::store::Store;

/// Downloads wait on the network, not on processors.
const CONNECTIONS: usize = 8;

pub struct Sources<'a> {
    recipe: &'a Recipe,
    store: &'a Store,
    site: Site,
    offline: bool,
    apt: Mutex<Option<Arc<apt::Apt>>>,
}

impl<'a> Sources<'a> {
    pub fn new(recipe: &'a Recipe, store: &'a Store, offline: bool) -> Result<Self> {
        Ok(Self { recipe, store, site: Site::load()?, offline, apt: Mutex::default() })
    }

    /// Refuses, when offline, to go on to `purpose`.
    fn need_network(&self, purpose: impl std::fmt::Display) -> Result<()> {
        if self.offline {
            let hint = "run `kimg fetch` with a network first";
            bail!(Problem::new(format!("cannot {purpose} while offline")).hint(hint));
        }
        Ok(())
    }

    /// apt with the indexes of today's archive, which are read at most once.
    fn apt(&self) -> Result<Arc<apt::Apt>> {
        let mut apt = self.apt.lock().expect("no panic under the lock");
        if apt.is_none() {
            *apt = Some(Arc::new(self.open_apt(apt_sources::Mirrors::current(&self.site)?)?));
        }
        Ok(apt.clone().expect("it was just opened"))
    }

    fn open_apt(&self, mirrors: apt_sources::Mirrors) -> Result<apt::Apt> {
        let sources = apt_sources::list(self.recipe, &self.site, &mirrors)?;
        apt::Apt::open(self.store, self.recipe.arch, &sources)
    }
}
