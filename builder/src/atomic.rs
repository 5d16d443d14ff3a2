//! Writes that leave either the old file or the new one, whenever the power goes.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    write_with(path, |mut file| Ok(file.write_all(bytes)?))
}

pub fn write_with(path: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let attempt = || -> Result<()> {
        let path = std::path::absolute(path)?;
        let folder = path.parent().context("it is not a file")?;
        let usual = Permissions::from_mode(0o666);
        let file = tempfile::Builder::new().permissions(usual).tempfile_in(folder)?;
        fill(file.as_file())?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        Ok(fs_err::File::open(folder)?.sync_all()?)
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}
