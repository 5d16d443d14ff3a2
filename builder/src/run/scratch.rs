//! The folder that holds a run's disks and keys.

use std::fs::{File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::container;

const PREFIX: &str = "kimg-run-";
/// Made once the folder is locked. Until then, an unlocked folder is not an abandoned one.
const CLAIMED: &str = "claimed";

/// Locked while its run lives, so that the next run can tell and clear what a killed one left.
pub struct Scratch {
    path: PathBuf,
    _lock: File,
}

impl Scratch {
    pub fn new() -> Result<Self> {
        // Not /tmp, which is often in memory.
        let parent = std::env::var_os("TMPDIR").filter(|path| !path.is_empty());
        let parent = std::path::absolute(parent.unwrap_or("/var/tmp".into()))?;
        for entry in fs_err::read_dir(&parent)?.flatten() {
            drop(Self::adopt_abandoned(entry.path()));
        }
        let mut builder = tempfile::Builder::new();
        let folder = builder.prefix(PREFIX).permissions(Permissions::from_mode(0o700));
        let path = folder.tempdir_in(&parent).context("cannot make a scratch folder")?.keep();
        let lock = File::open(&path)?;
        lock.lock()?;
        fs_err::write(path.join(CLAIMED), "")?;
        Ok(Self { path, _lock: lock })
    }

    fn adopt_abandoned(path: PathBuf) -> Option<Self> {
        path.file_name()?.to_str()?.strip_prefix(PREFIX)?;
        let metadata = path.symlink_metadata().ok()?;
        let is_own = metadata.is_dir() && metadata.uid() == nix::unistd::geteuid().as_raw();
        let lock = (is_own && path.join(CLAIMED).exists()).then(|| File::open(&path))?.ok()?;
        lock.try_lock().ok()?;
        Some(Self { path, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let remove = || -> Result<()> {
            container::forget_all(&self.path)?;
            Ok(fs_err::remove_dir_all(&self.path)?)
        };
        if let Err(error) = remove() {
            eprintln!("warning: cannot clear {}: {error:#}", self.path.display());
        }
    }
}
