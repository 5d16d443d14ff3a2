//! Everything that reaches outside the machine: pinning a recipe's inputs, and fetching them.

mod addon;
mod apt;
mod apt_sources;
mod cache;
mod checksums;
mod client;
mod conda;
mod fetch;
mod images;
mod packages;
mod resolve;

use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};

use crate::problem::Problem;
use crate::recipe::{Recipe, Repository};
use crate::registry::{Registries, Remote};
use crate::site::Site;
use crate::store::Store;
use crate::web::Web;

/// The site's way out. One serves a whole command, which so keeps its connections and tokens.
pub struct Network {
    site: Site,
    web: Web,
    registries: Registries,
}

impl Network {
    pub fn of_site() -> Result<Self> {
        let site = Site::load()?;
        Ok(Self { web: site.web(), registries: Registries::default(), site })
    }

    pub fn open(&self, repository: &Repository) -> Result<Remote> {
        self.registries.open(&self.web, repository)
    }
}

pub struct Sources<'a> {
    recipe: &'a Recipe,
    store: &'a Store,
    network: &'a Network,
    offline: bool,
    apt: Mutex<Option<Arc<apt::Apt>>>,
}

impl<'a> Sources<'a> {
    pub fn new(recipe: &'a Recipe, store: &'a Store, network: &'a Network, offline: bool) -> Self {
        Self { recipe, store, network, offline, apt: Mutex::default() }
    }

    /// Refuses, when offline, to go on to `purpose`.
    fn need_network(&self, purpose: impl std::fmt::Display) -> Result<()> {
        if self.offline {
            let hint = "run `kimg fetch` with a network first, or bring it in a `kimg bundle`";
            bail!(Problem::new(format!("cannot {purpose} while offline")).hint(hint));
        }
        Ok(())
    }

    /// apt with the indexes of today's archive, which are read at most once.
    fn apt(&self) -> Result<Arc<apt::Apt>> {
        let mut apt = self.apt.lock().expect("no panic under the lock");
        if apt.is_none() {
            *apt =
                Some(Arc::new(self.open_apt(apt_sources::Mirrors::current(&self.network.site)?)?));
        }
        Ok(apt.clone().expect("it was just opened"))
    }

    fn open_apt(&self, mirrors: apt_sources::Mirrors) -> Result<apt::Apt> {
        let sources = apt_sources::list(self.recipe, &self.network.site, &mirrors)?;
        apt::Apt::open(self.store, self.recipe.arch, &sources)
    }
}
