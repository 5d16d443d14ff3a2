//! The output folder, which one build at a time writes to, and which never shows half a file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err::File;

use super::Output;
use crate::digest::Digest;
use crate::store::Stamp;

const PARTIAL: &str = ".kimg-partial";

pub struct Folder {
    pub path: PathBuf,
    handle: File,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        fs_err::create_dir_all(path)?;
        let handle = File::open(path)?;
        handle.file().lock()?;
        Ok(Self { path: fs_err::canonicalize(path)?, handle })
    }

    pub fn stamp(&self, name: &str) -> Result<Stamp> {
        Ok(Stamp::of(&fs_err::symlink_metadata(self.path.join(name))?))
    }

    pub fn has(&self, name: &str, stamp: &Stamp) -> bool {
        self.stamp(name).is_ok_and(|found| found == *stamp)
    }

    fn partial(&self, name: &str) -> PathBuf {
        self.path.join(format!(".{}{PARTIAL}", name.replace('/', ".")))
    }

    /// Writes a file that is not yet in its place. It goes away unless it is committed.
    pub fn draft<T>(
        &self,
        name: &str,
        write: impl FnOnce(&std::fs::File) -> Result<T>,
    ) -> Result<T> {
        let mut options = fs_err::OpenOptions::new();
        let file =
            options.read(true).write(true).create(true).truncate(true).open(self.partial(name))?;
        write(file.file()).with_context(|| self.failure(name))
    }

    /// Hashes a draft, and makes it durable.
    pub fn seal(&self, name: String) -> Result<Output> {
        let path = self.partial(&name);
        let sha256 = std::thread::scope(|scope| {
            let synced = scope.spawn(|| std::fs::File::open(&path)?.sync_all());
            let sha256 = Digest::of_file(&path);
            synced.join().expect("syncing does not panic").and(sha256)
        });
        Ok(Output { sha256: sha256.with_context(|| self.failure(&name))?, name })
    }

    fn failure(&self, name: &str) -> String {
        format!("cannot write {}", self.path.join(name).display())
    }

    pub fn commit(&self, outputs: Vec<Output>) -> Result<Vec<(Output, Stamp)>> {
        // While the old files are open, a rename need not wait for their blocks to be freed, so
        // the folder is a mix of two builds for only an instant.
        let _old: Vec<_> = outputs.iter().map(|it| File::open(self.path.join(&it.name))).collect();
        for Output { name, .. } in &outputs {
            let path = self.path.join(name);
            path.parent().map(fs_err::create_dir_all).transpose()?;
            fs_err::rename(self.partial(name), path)?;
        }
        self.handle.sync_all()?;
        let stamped = outputs.into_iter().map(|output| {
            let stamp = self.stamp(&output.name)?;
            stamp.settle();
            Ok((output, stamp))
        });
        stamped.collect()
    }
}

impl Drop for Folder {
    /// Also clears away what a killed build left.
    fn drop(&mut self) {
        for entry in fs_err::read_dir(&self.path).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().ends_with(PARTIAL) {
                let _the_next_build_tries_again = fs_err::remove_file(entry.path());
            }
        }
    }
}
