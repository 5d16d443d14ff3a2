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
use crate::digest::Digest;
use crate::problem::Problem;
use crate::{atomic, toml_file};

const VARIABLE: &str = "KIMG_SECRETS";

fn secrets_path(cluster: &Path) -> PathBuf {
    toml_file::companion(cluster, "secrets")
}

fn fingerprint_path(cluster: &Path) -> PathBuf {
    toml_file::companion(cluster, "fingerprint")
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
    // With no fingerprint to tell, what a command or a variable gives may be another cluster's.
    let Some(secrets) = in_file(cluster)? else { return Ok(None) };
    record_fingerprint(cluster, &secrets)?;
    eprintln!("wrote {}: commit it", fingerprint_path(cluster).display());
    Ok(Some(secrets))
}

/// Writes the secrets and their fingerprint, neither of which may exist yet.
pub fn store(cluster: &Path, secrets: &Secrets) -> Result<()> {
    atomic::create_private(&secrets_path(cluster), &secrets.to_file()?)?;
    record_fingerprint(cluster, secrets)
}

fn record_fingerprint(cluster: &Path, secrets: &Secrets) -> Result<()> {
    let line = format!("{}\n", secrets.ca.certificate.fingerprint()?);
    Ok(fs_err::write(fingerprint_path(cluster), line)?)
}

fn ignore_in_git(secrets: &Path) -> Result<()> {
    // The secrets, and what is made from them under the names that the manual uses.
    const RULES: [&str; 5] = ["*.secrets", "*.credential", "*user-data", "*kubeconfig", "seed.iso"];
    let path = secrets.with_file_name(".gitignore");
    let present = if path.try_exists()? { fs_err::read_to_string(&path)? } else { String::new() };
    let lacking =
        Vec::from_iter(RULES.into_iter().filter(|rule| present.lines().all(|it| it != *rule)));
    if !lacking.is_empty() {
        let separator = if present.is_empty() || present.ends_with('\n') { "" } else { "\n" };
        let mut file = fs_err::OpenOptions::new().create(true).append(true).open(&path)?;
        writeln!(file, "{separator}{}", lacking.join("\n"))?;
    }
    Ok(())
}

pub fn fingerprint(cluster: &Path) -> Result<String> {
    let path = fingerprint_path(cluster);
    if !path.try_exists()? {
        let cause = format!("{} does not exist", path.display());
        bail!(Problem::new(cause).hint(format!("run `kimg cluster init {}`", cluster.display())));
    }
    let text = toml_file::read(&path)?.text.trim().to_lowercase();
    let damaged = Problem::new(format!("{} holds no fingerprint", path.display()));
    let hash = text.strip_prefix("sha256:").and_then(|hex| hex.parse::<Digest>().ok());
    Ok(hash.context(damaged.hint("restore it from version control"))?.prefixed())
}

/// `None` if the secrets come from a command or a variable.
pub fn file_in_use(cluster: &Cluster) -> Option<PathBuf> {
    let others = [cluster.secrets_command.clone(), std::env::var(VARIABLE).ok()];
    others.iter().flatten().all(String::is_empty).then(|| secrets_path(&cluster.file))
}

/// Over an earlier version of the same secrets, and over nothing else.
pub fn replace(path: &Path, secrets: &Secrets) -> Result<()> {
    if !path.try_exists()? {
        return atomic::create_private(path, &secrets.to_file()?);
    }
    if !Secrets::from_file(&toml_file::read(path)?.text).is_ok_and(|old| old.ca == secrets.ca) {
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
    let variable = std::env::var(VARIABLE).ok().filter(|text| !text.is_empty());
    match (command.filter(|command| !command.is_empty()), variable) {
        (Some(command), _) => parse("the secrets command's output", &output_of(command, cluster)?),
        (None, Some(text)) => parse(VARIABLE, &text),
        (None, None) => return in_file(cluster),
    }
    .map(Some)
}

fn in_file(cluster: &Path) -> Result<Option<Secrets>> {
    let path = secrets_path(cluster);
    let file = path.try_exists()?.then(|| toml_file::read(&path)).transpose()?;
    file.map(|file| parse(&file.name, &file.text)).transpose()
}

fn parse(source: &str, text: &str) -> Result<Secrets> {
    Secrets::from_file(text).map_err(|error| {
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
    Ok(String::from_utf8_lossy_owned(output.stdout))
}
