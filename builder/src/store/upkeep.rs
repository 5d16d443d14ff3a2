//! Finds damaged entries, and collects those that no recipe needs.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;
use walkdir::os::unix::MetadataExt;

use super::{Shelf, Store};

use crate::content::{Pack, sealed};
use crate::digest::Digest;
use crate::lock::Lock;
use crate::problem::Problem;

/// What one command last used for the recipe with this lock.
#[derive(Serialize, Deserialize)]
struct User {
    /// A path, which need not be text.
    lock: OsString,
    entries: BTreeSet<(Shelf, Digest)>,
}

#[derive(Default, Serialize)]
pub struct Swept {
    pub kept: usize,
    pub removed: Vec<PathBuf>,
    pub removed_bytes: u64,
}

impl Store {
    /// Keeps what `command` has used, and what `lock` pins, for as long as that lock exists.
    pub fn register(&self, lock: &Path, command: &str) -> Result<()> {
        let lock = std::path::absolute(lock)?;
        let key = Digest::of_value(&(lock.as_os_str().as_encoded_bytes(), command));
        let entries = self.used.lock().expect("no panic under the lock").clone();
        let record = sealed::seal(&User { lock: lock.into(), entries }, &key)?;
        let path = self.shelf(Shelf::Users).join(key.to_string());
        if fs_err::read(&path).is_ok_and(|old| old == record) {
            return Ok(());
        }
        // Unlike a note, it cannot be made again, so it must outlast a power cut.
        let mut file = self.scratch_file()?;
        file.write_all(&record)?;
        file.as_file().sync_all()?;
        Ok(fs_err::rename(file.path(), path)?)
    }

    /// Removes what no recipe needs; with `all`, everything.
    pub fn collect(&self, all: bool, dry_run: bool) -> Result<Swept> {
        self.take_alone()?;
        let needed = if all { BTreeSet::new() } else { self.needed()? };
        let (kept, unneeded) = self
            .entries(&Shelf::ALL)?
            .into_iter()
            .partition(|entry| entry.key.is_some_and(|key| needed.contains(&(entry.shelf, key))));
        sweep(kept, unneeded, dry_run)
    }

    /// For a lock that has no home of its own, so that what it pins is not collected.
    pub fn keep_lock(&self, text: &[u8]) -> Result<PathBuf> {
        let folder = self.root.join("locks");
        fs_err::create_dir_all(&folder)?;
        let path = folder.join(Digest::of(text).to_string());
        crate::atomic::write(&path, text).map(|()| path)
    }

    fn needed(&self) -> Result<BTreeSet<(Shelf, Digest)>> {
        let mut needed = BTreeSet::new();
        for Entry { key, path, .. } in self.entries(&[Shelf::Users])? {
            let Some(key) = key else { continue };
            let user: User = sealed::open(&fs_err::read(&path)?, &key).with_context(|| {
                let hint = "run `kimg store check`, then `kimg lock` on each recipe to keep";
                Problem::new(format!("{} is damaged", path.display())).hint(hint)
            })?;
            if fs_err::exists(&user.lock)? {
                let lock =
                    Lock::read(user.lock.as_ref()).context("cannot tell what a recipe needs")?;
                needed.extend(lock.digests().map(|digest| (Shelf::Downloads, digest)));
                needed.extend(user.entries.into_iter().filter(|it| it.0 != Shelf::Partial));
                needed.insert((Shelf::Users, key));
            }
        }
        Ok(needed)
    }

    /// Reads every entry that an image can be made from, and removes the damaged ones.
    pub fn remove_damaged(&self) -> Result<Swept> {
        let entries =
            self.entries(&[Shelf::Downloads, Shelf::Packs, Shelf::Notes, Shelf::Users])?;
        let verdicts = entries.into_par_iter().map(|entry| Ok((entry.is_whole()?, entry)));
        let (whole, damaged): (Vec<_>, Vec<_>) =
            verdicts.collect::<Result<Vec<_>>>()?.into_iter().partition(|(whole, _)| *whole);
        let entries = |verdicts: Vec<(bool, Entry)>| verdicts.into_iter().map(|it| it.1).collect();
        sweep(entries(whole), entries(damaged), false)
    }

    fn entries(&self, shelves: &[Shelf]) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for &shelf in shelves {
            for entry in fs_err::read_dir(self.shelf(shelf))? {
                let entry = entry?;
                let key = entry.file_name().to_str().and_then(|name| name.parse().ok());
                entries.push(Entry { shelf, key, path: entry.path() });
            }
        }
        Ok(entries)
    }
}

struct Entry {
    shelf: Shelf,
    key: Option<Digest>,
    path: PathBuf,
}

impl Entry {
    fn is_whole(&self) -> Result<bool> {
        let Some(key) = &self.key else { return Ok(false) };
        Ok(match self.shelf {
            Shelf::Downloads => Digest::of_file(&self.path)? == *key,
            Shelf::Packs => Pack::open(&self.path, key)?.is_some_and(|pack| pack.is_whole()),
            _ => sealed::open::<()>(&fs_err::read(&self.path)?, key).is_some(),
        })
    }
}

fn sweep(kept: Vec<Entry>, unwanted: Vec<Entry>, dry_run: bool) -> Result<Swept> {
    let mut swept = Swept { kept: kept.len(), ..Swept::default() };
    for Entry { path, .. } in unwanted {
        let files = WalkDir::new(&path).into_iter().flatten().flat_map(|file| file.metadata());
        swept.removed_bytes += files.map(|file| file.blocks() * 512).sum::<u64>();
        if !dry_run {
            remove(&path)?;
        }
        swept.removed.push(path);
    }
    Ok(swept)
}

/// Removes a file or a folder, even one whose own folders are read-only.
pub fn remove(path: &Path) -> Result<()> {
    if !fs_err::symlink_metadata(path)?.is_dir() {
        return Ok(fs_err::remove_file(path)?);
    }
    fs_err::set_permissions(path, PermissionsExt::from_mode(0o700))?;
    fs_err::read_dir(path)?.try_for_each(|entry| remove(&entry?.path()))?;
    Ok(fs_err::remove_dir(path)?)
}
