//! Writes that leave either the old file or the new one, whenever the power goes.

use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tempfile::{NamedTempFile, PersistError};

use crate::problem::Problem;

pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    write_with(path, |mut file| Ok(file.write_all(bytes)?))
}

pub fn write_with(path: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    put(path, 0o666, fill, |file, path| file.persist(path))
}

/// Makes a file that only its owner can read, and never over another.
pub fn create_private(path: &Path, text: &str) -> Result<()> {
    put(
        path,
        0o600,
        |mut file| Ok(writeln!(file, "{text}")?),
        |file, path| file.persist_noclobber(path),
    )
}

/// Over an earlier file of its kind, which `start` tells, and over nothing else.
pub fn renew(path: &Path, start: &str, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    if path.try_exists()? {
        let mut head = Vec::new();
        fs_err::File::open(path)?.take(start.len() as u64).read_to_end(&mut head)?;
        let cause = format!("{} exists, and is another kind of file", path.display());
        ensure!(
            start.as_bytes().starts_with(&head),
            Problem::new(cause).hint("give -o another name")
        );
    }
    write_with(path, fill)
}

fn put(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&File) -> Result<()>,
    persist: fn(NamedTempFile, &Path) -> Result<File, PersistError>,
) -> Result<()> {
    let attempt = || -> Result<()> {
        let path = std::path::absolute(path)?;
        let folder = path.parent().context("it is not a file")?;
        let file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(folder)?;
        fill(file.as_file())?;
        file.as_file().sync_all()?;
        persist(file, &path)?;
        Ok(fs_err::File::open(folder)?.sync_all()?)
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}
