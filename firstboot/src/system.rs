//! Running the image's programs, and writing files.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use fs_err::os::unix::fs::OpenOptionsExt;
use kimg_firstboot::config::redact;
use serde::de::DeserializeOwned;

pub const PUBLIC: u32 = 0o644;
pub const PRIVATE: u32 = 0o600;

/// Runs a program to its end and returns what it printed.
pub fn run(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).args(arguments).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} ended with {}: {complaint}", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

pub fn read_if_present(path: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
    match fs_err::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => Ok(Some(result?)),
    }
}

pub fn remove(path: impl AsRef<Path>) -> Result<()> {
    match fs_err::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => Ok(result?),
    }
}

pub fn remove_folder(path: impl AsRef<Path>) -> Result<()> {
    Ok(if path.as_ref().try_exists()? { fs_err::remove_dir_all(path) } else { Ok(()) }?)
}

pub fn private_folder(path: &str) -> Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path).context(path.to_owned())
}

/// A file of JSON that may hold secrets. One that cannot be read is an error, not an absence.
pub fn load<T: DeserializeOwned>(path: &str) -> Result<Option<T>> {
    let loaded = read_if_present(path)?.map(|json| serde_json::from_slice(&json));
    loaded.transpose().map_err(|error| anyhow!("{path}: {}", redact(&error.to_string())))
}

pub fn sha256(input: &mut dyn Read) -> Result<Vec<u8>> {
    let (mut hash, mut buffer) =
        (ring::digest::Context::new(&ring::digest::SHA256), vec![0; 64 << 10]);
    loop {
        match input.read(&mut buffer)? {
            0 => return Ok(hash.finish().as_ref().into()),
            len => hash.update(&buffer[..len]),
        }
    }
}

/// Replaces a file in one step. It may not survive a power cut, so it suits what every boot derives.
pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    replace(path.as_ref(), content.as_ref(), mode, |_| Ok(()))
}

/// Replaces a file such that a power cut leaves the old or the new, and after this returns, the new.
pub fn write_durably(path: impl AsRef<Path>, content: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    let path = path.as_ref();
    replace(path, content.as_ref(), mode, fs_err::File::sync_all)?;
    Ok(fs_err::File::open(folder_of(path)?)?.sync_all()?)
}

fn replace(
    path: &Path,
    content: &[u8],
    mode: u32,
    before_renaming: fn(&fs_err::File) -> std::io::Result<()>,
) -> Result<()> {
    fs_err::create_dir_all(folder_of(path)?)?;
    let draft = path.with_added_extension("kimg-new");
    let mut options = fs_err::OpenOptions::new();
    let mut file = options.write(true).create(true).truncate(true).mode(mode).open(&draft)?;
    file.write_all(content)?;
    before_renaming(&file)?;
    Ok(fs_err::rename(draft, path)?)
}

fn folder_of(path: &Path) -> Result<&Path> {
    path.parent().with_context(|| format!("{} is not a file", path.display()))
}

/// A runtime tells init by a variable, and systemd tells all others by a file.
pub fn in_container() -> bool {
    std::env::var_os("container").is_some() || Path::new("/run/systemd/container").exists()
}
