//! Takes a recipe along `recipe → lock → store → tree → formats`.

mod bootable;
mod outputs;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
pub use bootable::Bootable;
pub use outputs::{LISTING, Output, SUMS, read_sums};

use crate::content::Damaged;
use crate::digest::Digest;
use crate::lock::Lock;
use crate::problem::Problem;
use crate::recipe::Recipe;
use crate::source::{Locking, Sources};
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
    pub store: Store,
    lock: Lock,
    policy: Policy,
}

impl Project {
    pub fn open(recipe: &Path, policy: Policy) -> Result<Self> {
        let recipe = Recipe::load(recipe)?;
        let store = Store::open(&site::store_folder()?)?;
        let path = &recipe.lock_path;
        let lock = match (path.exists(), &policy.locking) {
            (true, _) => Some(Lock::read(path)?),
            (false, Locking::Frozen) => bail!(
                Problem::new(format!("there is no lock at {}", path.display()))
                    .hint("run `kimg lock` on the recipe, and commit the lock")
            ),
            (false, _) => None,
        };
        let is_new = lock.is_none();
        let mut project = Self { recipe, store, lock: lock.unwrap_or_default(), policy };
        let lock = project.mending(|it| it.sources()?.resolve(&it.lock, &it.policy.locking))?;
        project.save(lock, is_new)?;
        Ok(project)
    }

    fn sources(&self) -> Result<Sources<'_>> {
        Sources::new(&self.recipe, &self.store, self.policy.offline)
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

    pub fn fetch(&self) -> Result<()> {
        self.sources()?.fetch(&self.lock)
    }

    /// Hands the finished trees to `consume`, which runs again if it meets a damaged store entry.
    pub fn with_assembly<T>(
        &mut self,
        listings: &Listings,
        consume: impl Fn(&Self, &Assembly) -> Result<T>,
    ) -> Result<T> {
        self.mending(|project| {
            project.fetch()?;
            let Self { recipe, store, lock, policy } = &*project;
            let mut steps = Steps::new(&lock.step, &policy.locking);
            let assembly = Assembler { recipe, lock, listings, store }.assemble(&mut steps)?;
            let mut lock = lock.clone();
            lock.step = steps.pins;
            project.save(lock, false)?;
            consume(project, &assembly)
        })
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
