//! The store keeps downloads by their hash, and derived results by the hash of their inputs.
//!
//! Entries appear by rename and never change. Every read is checked, so a damaged entry is
//! found, not used. Builds share the store, and upkeep has it alone.

mod stamp;
pub mod upkeep;

use std::collections::BTreeSet;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use fs_err::{File, OpenOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use stamp::Stamp;
use tempfile::{NamedTempFile, TempDir};

use crate::content::{Damaged, sealed};
use crate::digest::Digest;
use crate::progress;

const VERSION: &str = "v1";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, serde::Deserialize)]
pub enum Shelf {
    Downloads,
    /// Inputs, unpacked and compressed for images.
    Packs,
    /// Small results.
    Notes,
    /// Unpacked roots and disks for `kimg run`.
    Runs,
    /// The private state of apt and micromamba.
    Clients,
    /// What each recipe last used.
    Users,
    /// Downloads to resume.
    Partial,
    Claims,
    Scratch,
}

impl Shelf {
    const ALL: [Self; 9] = {
        use Shelf::*;
        [Downloads, Packs, Notes, Runs, Clients, Users, Partial, Claims, Scratch]
    };
}

pub struct Store {
    root: PathBuf,
    /// Stands in for the packs, when nothing derived may be reused.
    fresh_packs: Option<TempDir>,
    used: Mutex<BTreeSet<(Shelf, Digest)>>,
    gate: File,
}

/// The sole right to make one entry. It ends when dropped, or with the process.
pub struct Claim(#[expect(dead_code, reason = "held for its lock")] File);

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let root = std::path::absolute(folder)?.join(VERSION);
        fs_err::create_dir_all(&root)?;
        let gate = File::open(&root)?;
        gate.file().lock_shared()?;
        let store = Self { root, fresh_packs: None, used: Mutex::default(), gate };
        Shelf::ALL.into_iter().try_for_each(|shelf| fs_err::create_dir_all(store.shelf(shelf)))?;
        Ok(store)
    }

    pub fn without_packs(mut self) -> Result<Self> {
        self.fresh_packs = Some(self.scratch_folder()?);
        Ok(self)
    }

    pub fn folder(&self) -> &Path {
        &self.root
    }

    fn shelf(&self, shelf: Shelf) -> PathBuf {
        match (shelf, &self.fresh_packs) {
            (Shelf::Packs, Some(fresh)) => fresh.path().to_owned(),
            _ => self.root.join(format!("{shelf:?}").to_lowercase()),
        }
    }

    /// Where an entry is or would be. Asking counts as using it.
    pub fn path(&self, shelf: Shelf, key: &Digest) -> PathBuf {
        self.used.lock().expect("no panic under the lock").insert((shelf, *key));
        self.shelf(shelf).join(key.to_string())
    }

    pub fn has(&self, download: &Digest) -> bool {
        self.path(Shelf::Downloads, download).exists()
    }

    pub fn open_download(&self, digest: &Digest) -> Result<std::fs::File> {
        let path = self.path(Shelf::Downloads, digest);
        let mut file = File::open(&path)?;
        ensure!(Digest::of_reader(&mut file)? == *digest, Damaged::error(&path));
        file.rewind()?;
        Ok(file.into_file())
    }

    /// Moves `file`, which the caller has found to be `digest`, in among the downloads.
    pub fn admit(&self, file: &Path, digest: &Digest) -> Result<()> {
        File::open(file)?.sync_all()?;
        Ok(fs_err::rename(file, self.path(Shelf::Downloads, digest))?)
    }

    pub fn add(&self, bytes: &[u8]) -> Result<Digest> {
        let (mut file, digest) = (self.scratch_file()?, Digest::of(bytes));
        file.write_all(bytes)?;
        self.admit(file.path(), &digest).map(|()| digest)
    }

    /// Waits until no other thread or process is making the entry `key`.
    pub fn claim(&self, key: &Digest) -> Result<Claim> {
        let path = self.shelf(Shelf::Claims).join(key.to_string());
        let file = OpenOptions::new().create(true).append(true).open(path)?;
        file.file().lock()?;
        Ok(Claim(file))
    }

    pub fn scratch_file(&self) -> Result<NamedTempFile> {
        let usual = std::os::unix::fs::PermissionsExt::from_mode(0o666);
        Ok(tempfile::Builder::new().permissions(usual).tempfile_in(self.shelf(Shelf::Scratch))?)
    }

    pub fn scratch_folder(&self) -> Result<TempDir> {
        Ok(TempDir::new_in(self.shelf(Shelf::Scratch))?)
    }

    /// The note `key`. One that is damaged is as good as none.
    pub fn recall<T: DeserializeOwned>(&self, key: &Digest) -> Option<T> {
        sealed::open(&fs_err::read(self.path(Shelf::Notes, key)).ok()?, key)
    }

    pub fn remember(&self, key: &Digest, note: &impl Serialize) -> Result<()> {
        let mut file = self.scratch_file()?;
        file.write_all(&sealed::seal(note, key)?)?;
        file.persist(self.path(Shelf::Notes, key)).context("cannot write to the store")?;
        Ok(())
    }

    /// Waits until nothing else has the store open.
    fn take_alone(&self) -> Result<()> {
        if self.gate.file().try_lock().is_err() {
            progress::note("waiting for other kimg commands to finish");
            self.gate.file().lock()?;
        }
        Ok(())
    }
}
