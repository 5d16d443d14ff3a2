//! Takes a recipe along `recipe → lock → store → tree → formats`.

mod bootable;
mod folder;
mod outputs;
mod share;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
pub use bootable::Bootable;
pub use outputs::{LISTING, Output, SUMS, read_sums};
pub use share::{Pushed, Tally};

use crate::bundle::Bundle;
use crate::content::Damaged;
use crate::digest::Digest;
use crate::lock::{Lock, Locking};
use crate::problem::Problem;
use crate::recipe::{Image, Located, Recipe};
use crate::source::{Network, Sources};
use crate::store::Store;
use crate::tree::step::Steps;
use crate::tree::{Assembler, Assembly};
use crate::unpack::local::Listings;
use crate::{progress, site};

#[derive(Default)]
pub struct Policy {
    pub locking: Locking,
    pub offline: bool,
}

/// A recipe, with its lock up to date.
pub struct Project {
    pub recipe: Recipe,
    bundle: Option<Bundle>,
    pub store: Store,
    network: Network,
    lock: Lock,
    policy: Policy,
}

impl Project {
    pub fn open(recipe: &Path, policy: Policy) -> Result<Self> {
        let recipe = Recipe::load(recipe)?;
        Self::new(recipe, Store::open(&site::store_folder()?)?, None, policy)
    }

    /// Offline, with downloads from `bundle`. Without a `recipe` at hand, it is the bundle's own.
    pub fn open_bundled(bundle: &Path, recipe: Option<&Path>, locking: Locking) -> Result<Self> {
        let store = Store::open(&site::store_folder()?)?;
        let bundle = Bundle::open(bundle, &store)?;
        let (recipe, locking) = match recipe.filter(|it| it.exists() || *it != bundle.recipe_name())
        {
            Some(path) => (Recipe::load(path)?, locking),
            None => (bundle.recipe()?, Locking::Frozen),
        };
        Self::new(recipe, store, Some(bundle), Policy { locking, offline: true })
    }

    fn new(recipe: Recipe, store: Store, bundle: Option<Bundle>, policy: Policy) -> Result<Self> {
        let path = &recipe.lock_path;
        let is_new = !path.exists();
        let lock = match (&bundle, &policy.locking) {
            _ if !is_new => Lock::read(path)?,
            (_, Locking::Frozen) => bail!(
                Problem::new(format!("there is no lock at {}", path.display()))
                    .hint("run `kimg lock` on the recipe, and commit the lock")
            ),
            (Some(bundle), _) => Lock::read(&bundle.lock_path)?,
            (None, _) => Lock::default(),
        };
        let mut project =
            Self { recipe, bundle, store, network: Network::of_site()?, lock, policy };
        let (lock, images) = project.mending(|project| project.resolve())?;
        project.recipe.meaning.images.extend(images);
        project.save(lock, is_new)?;
        Ok(project)
    }

    fn resolve(&self) -> Result<(Lock, Vec<Located<Image>>)> {
        // A chart that has changed is rendered now, by the bundle's Helm.
        let mut bundle = self.bundle.iter().filter(|_| !self.lock.addon.is_empty());
        bundle.try_for_each(|bundle| bundle.stock(&self.store, &self.lock))?;
        self.sources().resolve(&self.lock, &self.policy.locking)
    }

    fn sources(&self) -> Sources<'_> {
        Sources::new(&self.recipe, &self.store, &self.network, self.policy.offline)
    }

    fn save(&mut self, lock: Lock, is_new: bool) -> Result<()> {
        if is_new || lock != self.lock {
            if !is_new {
                self.lock.changes_to(&lock).iter().for_each(progress::note);
            }
            lock.write(&self.recipe.lock_path)?;
            progress::note(format_args!("wrote {}", self.recipe.lock_path.display()));
            self.lock = lock;
        }
        self.store.register(&self.recipe.lock_path, "lock")
    }

    /// Fills the store, and pins the steps.
    pub fn complete(&mut self) -> Result<()> {
        self.mending(|project| project.fetch())?;
        self.take_steps()
    }

    fn fetch(&self) -> Result<()> {
        self.bundle.iter().try_for_each(|bundle| bundle.stock(&self.store, &self.lock))?;
        self.sources().fetch(&self.lock)
    }

    /// What a step changes is known only once it has run, in the tree.
    pub fn take_steps(&mut self) -> Result<()> {
        if self.recipe.has_steps() {
            self.with_assembly(&self.listings(None)?, |_, _| Ok(()))?;
        }
        Ok(())
    }

    /// Hands the finished trees to `consume`, which runs again if it meets a damaged store entry.
    pub fn with_assembly<T>(
        &mut self,
        listings: &Listings,
        consume: impl Fn(&Self, &Assembly) -> Result<T>,
    ) -> Result<T> {
        self.mending(|project| {
            project.fetch()?;
            let mut steps = Steps::new(&project.lock.step, &project.policy.locking);
            let assembly = project.assembler(listings).assemble(&mut steps)?;
            let mut lock = project.lock.clone();
            lock.step = steps.pins;
            project.save(lock, false)?;
            consume(project, &assembly)
        })
    }

    fn assembler<'a>(&'a self, listings: &'a Listings) -> Assembler<'a> {
        Assembler { recipe: &self.recipe, lock: &self.lock, listings, store: &self.store }
    }

    fn mending<T>(&mut self, work: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        match work(self) {
            Err(error) if Damaged::caused(&error) => {
                progress::note(format_args!("{}; checking the store", error.root_cause()));
                let count = self.store.remove_damaged()?.removed.len();
                progress::note(format_args!("removed {count} damaged entries, and starting again"));
                work(self)
            }
            outcome => outcome,
        }
    }

    /// `written` is a folder that the command will write to.
    pub fn listings(&self, written: Option<&Path>) -> Result<Listings> {
        let written = written.into_iter().chain([self.store.folder()]).map(fs_err::canonicalize);
        Listings::of(&self.recipe, &written.collect::<Result<Vec<PathBuf>, _>>()?)
    }

    /// Covers everything that the outputs depend on.
    fn inputs(&self, listings: &Listings) -> Digest {
        Digest::cache_key(&(self.recipe.text_digest, &self.lock, listings))
    }
}
