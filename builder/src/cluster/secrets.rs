//! A cluster's secrets file, which git must not see, and its CA's fingerprint, which git must.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use kimg_firstboot::config::{Secrets, redact};
use time::OffsetDateTime;

use super::access::Cluster;
use super::file;
use super::fleet::Fleet;
use crate::problem::Problem;
use crate::{atomic, toml_file};

const VARIABLE: &str = "KIMG_SECRETS";

fn secrets_path(cluster: &Path) -> PathBuf {
    cluster.with_extension("secrets")
}

fn fingerprint_path(cluster: &Path) -> PathBuf {
    cluster.with_extension("fingerprint")
}

/// Creates the secrets of a cluster, or of all in its fleet, unless they have some. It can be run
/// again after an interruption.
pub fn init(Cluster { file: path, secrets_command }: &Cluster) -> Result<()> {
    let fleet = match Fleet::at(path)? {
        Some(fleet) => Some(fleet),
        None => Fleet::around(path, &file::parse(&toml_file::read(path)?)?)?.map(|(it, _)| it),
    };
    let files =
        fleet.map_or(vec![path.clone()], |it| it.members.into_iter().map(|it| it.file).collect());
    let found = files.iter().map(|file| take_up(file, secrets_command.as_deref()));
    let found = found.collect::<Result<Vec<_>>>()?;
    let mut seed = found.iter().flatten().map(|secrets| secrets.keys.seed).next();
    for (file, found) in files.iter().zip(found) {
        let is_new = found.is_none();
        let mut secrets = found.map_or_else(|| Secrets::generate(OffsetDateTime::now_utc()), Ok)?;
        let shared = *seed.get_or_insert(secrets.keys.seed);
        let cause = format!(
            "{} got its secrets outside this fleet, so it would not trust the others' certificates",
            file.display()
        );
        ensure!(
            is_new || secrets.keys.seed == shared,
            Problem::new(cause).hint("take it out of the fleet, or make it anew")
        );
        if is_new {
            secrets.keys.seed = shared;
            ignore_in_git(&secrets_path(file))?;
            store(file, &secrets)?;
            eprintln!("wrote {}: keep it safe, and out of git", secrets_path(file).display());
            eprintln!("wrote {}: commit it", fingerprint_path(file).display());
        }
    }
    Ok(())
}

/// Those that it has already, with their fingerprint recorded.
fn take_up(cluster: &Path, command: Option<&str>) -> Result<Option<Secrets>> {
    if fingerprint_path(cluster).try_exists()? {
        let secrets = load(cluster, command)?;
        eprintln!("{} has its secrets already", cluster.display());
        return Ok(Some(secrets));
    }
    let Some(secrets) = find(cluster, command)? else { return Ok(None) };
    record_fingerprint(cluster, &secrets)?;
    eprintln!("wrote {}: commit it", fingerprint_path(cluster).display());
    Ok(Some(secrets))
}

/// Writes the secrets and their fingerprint, neither of which may exist yet.
pub fn store(cluster: &Path, secrets: &Secrets) -> Result<()> {
    create_private(&secrets_path(cluster), &secrets.to_file()?)?;
    record_fingerprint(cluster, secrets)
}

fn record_fingerprint(cluster: &Path, secrets: &Secrets) -> Result<()> {
    let line = format!("{}\n", secrets.ca.certificate.fingerprint()?);
    Ok(fs_err::write(fingerprint_path(cluster), line)?)
}

/// Makes a file that only its owner can read: whole or not at all, and never over another.
pub fn create_private(path: &Path, text: &str) -> Result<()> {
    let attempt = || -> Result<()> {
        let path = std::path::absolute(path)?;
        let folder = path.parent().context("it is not a file")?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(file, "{text}")?;
        file.as_file().sync_all()?;
        file.persist_noclobber(&path)?;
        Ok(fs_err::File::open(folder)?.sync_all()?)
    };
    attempt().with_context(|| format!("cannot create {}", path.display()))
}

fn ignore_in_git(secrets: &Path) -> Result<()> {
    // A pattern needs no escaping, whatever the file is called, and covers the next cluster too.
    const RULE: &str = "*.secrets";
    let path = secrets.with_file_name(".gitignore");
    let rules = if path.try_exists()? { fs_err::read_to_string(&path)? } else { String::new() };
    if !rules.lines().any(|rule| rule == RULE) {
        let separator = if rules.is_empty() || rules.ends_with('\n') { "" } else { "\n" };
        let mut file = fs_err::OpenOptions::new().create(true).append(true).open(&path)?;
        writeln!(file, "{separator}{RULE}")?;
    }
    Ok(())
}

pub fn fingerprint(cluster: &Path) -> Result<String> {
    let path = fingerprint_path(cluster);
    if !path.try_exists()? {
        let cause = format!("{} does not exist", path.display());
        bail!(Problem::new(cause).hint(format!("run `kimg cluster init {}`", cluster.display())));
    }
    Ok(toml_file::read(&path)?.text.trim().into())
}

/// `None` if the secrets come from a command or a variable.
pub fn file_in_use(cluster: &Cluster) -> Option<PathBuf> {
    let others = [cluster.secrets_command.clone(), std::env::var(VARIABLE).ok()];
    others.iter().flatten().all(String::is_empty).then(|| secrets_path(&cluster.file))
}

/// Over an earlier version of the same secrets, and over nothing else.
pub fn replace(path: &Path, secrets: &Secrets) -> Result<()> {
    if !path.try_exists()? {
        return create_private(path, &secrets.to_file()?);
    }
    if !Secrets::from_file(&fs_err::read_to_string(path)?).is_ok_and(|old| old.ca == secrets.ca) {
        let cause = format!("{} is not this cluster's secrets file", path.display());
        bail!(Problem::new(cause).hint("give another with -o"));
    }
    atomic::write_with(&fs_err::canonicalize(path)?, |mut file| {
        file.set_permissions(PermissionsExt::from_mode(0o600))?;
        Ok(writeln!(file, "{}", secrets.to_file()?)?)
    })
}

/// The cluster's own secrets, from the command, the variable or the file: the first that is given.
pub fn load(cluster: &Path, command: Option<&str>) -> Result<Secrets> {
    let (path, recorded) = (secrets_path(cluster), fingerprint(cluster)?);
    let Some(secrets) = find(cluster, command)? else {
        let cause = format!("this cluster has secrets, but {} is not here", path.display());
        let hint = format!("get it from whoever made it, or set {VARIABLE} or {VARIABLE}_COMMAND");
        bail!(Problem::new(cause).hint(hint));
    };
    let found = secrets.ca.certificate.fingerprint()?;
    if recorded != found {
        let cause = format!(
            "the secrets' CA, {found}, is not the one in {}",
            fingerprint_path(cluster).display()
        );
        bail!(Problem::new(cause).hint("these are another cluster's secrets: use this one's"));
    }
    Ok(secrets)
}

fn find(cluster: &Path, command: Option<&str>) -> Result<Option<Secrets>> {
    let path = secrets_path(cluster);
    let variable = std::env::var(VARIABLE).ok().filter(|text| !text.is_empty());
    let (source, text) = match (command.filter(|command| !command.is_empty()), variable) {
        (Some(command), _) => ("the secrets command's output".into(), output_of(command, cluster)?),
        (None, Some(text)) => (VARIABLE.into(), text),
        _ if path.try_exists()? => (path.display().to_string(), fs_err::read_to_string(&path)?),
        _ => return Ok(None),
    };
    Secrets::from_file(&text).map(Some).map_err(|error| {
        let cause = format!("{source}: {}", redact(&format!("{error:#}")));
        Problem::new(cause).hint("use the secrets as `kimg cluster init` wrote them").into()
    })
}

fn output_of(command: &str, cluster: &Path) -> Result<String> {
    // It may need to ask for a passphrase.
    let mut shell = Command::new("/bin/sh");
    shell.env("KIMG_CLUSTER", cluster);
    let output =
        shell.args(["-c", command]).stdin(Stdio::inherit()).stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        let cause = format!("the secrets command ended with {}", output.status);
        bail!(Problem::new(cause).hint("check that it prints the secrets when run by itself"));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
