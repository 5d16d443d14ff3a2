//! The operating system, as all of the agent uses it: programs, files and its own process.

use std::io::{ErrorKind, Read, Write};
use std::net::IpAddr;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result, anyhow, ensure};
use fs_err::os::unix::fs::OpenOptionsExt;
use kimg_firstboot::config::redact;
use kimg_firstboot::layout::AGENT;
use serde::de::DeserializeOwned;

pub const PUBLIC: u32 = 0o644;
pub const PRIVATE: u32 = 0o600;

/// Runs a program to its end and returns what it printed.
pub fn run(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).args(arguments).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} ended with {}: {complaint}", output.status);
    Ok(String::from_utf8_lossy_owned(output.stdout))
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

pub fn sha256_of_stream(input: &mut dyn Read) -> Result<Vec<u8>> {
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
    write_durably_with(path.as_ref(), content.as_ref(), mode, &|_| Ok(()))
}

/// The same, with `finish` done to the new file before it takes the old one's place.
pub fn write_durably_with(
    path: &Path,
    content: &[u8],
    mode: u32,
    finish: &dyn Fn(&fs_err::File) -> Result<()>,
) -> Result<()> {
    replace(path, content, mode, |draft| finish(draft).and_then(|()| Ok(draft.sync_all()?)))?;
    sync_folder(folder_of(path)?)
}

pub fn sync_folder(path: impl AsRef<Path>) -> Result<()> {
    Ok(fs_err::File::open(path.as_ref())?.sync_all()?)
}

fn replace(
    path: &Path,
    content: &[u8],
    mode: u32,
    finish: impl FnOnce(&fs_err::File) -> Result<()>,
) -> Result<()> {
    fs_err::create_dir_all(folder_of(path)?)?;
    let draft = path.with_added_extension("kimg-new");
    // One that was left behind would keep its own mode.
    remove(&draft)?;
    let mut file =
        fs_err::OpenOptions::new().write(true).create_new(true).mode(mode).open(&draft)?;
    file.write_all(content)?;
    finish(&file).or_else(|error| remove(&draft).and(Err(error)))?;
    Ok(fs_err::rename(draft, path)?)
}

fn folder_of(path: &Path) -> Result<&Path> {
    path.parent().with_context(|| format!("{} is not a file", path.display()))
}

/// A runtime tells init by a variable, and systemd tells all others by a file.
pub fn in_container() -> bool {
    std::env::var_os("container").is_some() || Path::new("/run/systemd/container").exists()
}

/// Init's own arguments, which stand for the kernel's. `/proc/1/cmdline` would not do: it is empty
/// for a moment while init becomes systemd.
pub const CONTAINER_ARGUMENTS: &str = "/run/kimg/cmdline";

pub fn kernel_argument(name: &str) -> Result<String> {
    let path = if in_container() { CONTAINER_ARGUMENTS } else { "/proc/cmdline" };
    let command_line = fs_err::read_to_string(path)?;
    let mut words = command_line.split_ascii_whitespace();
    let value = words.find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    Ok(value.with_context(|| format!("the kernel's command line has no {name}"))?.into())
}

/// A static program cannot load the image's name services, so `getent` is asked.
pub fn look_up(host: &str) -> Vec<IpAddr> {
    if let Ok(address) = host.parse() {
        return vec![address];
    }
    let answer = run("getent", &["ahosts", "--", host]).unwrap_or_default();
    let lines = answer.lines().filter(|line| line.contains("STREAM"));
    lines.filter_map(|line| line.split(' ').next()?.parse().ok()).collect()
}

/// While this is held, the agent does not start over.
pub fn hold_off_restart() -> MutexGuard<'static, ()> {
    static HOLD: Mutex<()> = Mutex::new(());
    HOLD.lock().unwrap()
}

/// In the same process.
pub fn restart_agent() -> Result<!> {
    let _hold = hold_off_restart();
    Err(Command::new(AGENT).arg("agent").exec().into())
}
