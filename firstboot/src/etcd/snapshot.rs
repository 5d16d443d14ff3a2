//! Snapshots as files, through the image's `etcdutl`.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::{Host, Store};
use kimg_firstboot::standing::Roll;
use serde_json::Value;

use super::Urls;
use crate::system;

/// More writes than a cluster makes between a backup and its restore.
const REVISION_BUMP: u64 = 1_000_000_000;

/// Checks the hash that ends a snapshot, and its database. Gives its revision.
pub fn verify(path: &str) -> Result<u64> {
    let (mut file, mut stated) = (fs_err::File::open(path)?, Vec::new());
    let len = file.metadata()?.len().saturating_sub(32);
    let hash = system::sha256_of_stream(&mut file.by_ref().take(len))?;
    file.read_to_end(&mut stated)?;
    ensure!(hash == stated, "etcd's snapshot does not have its own hash");
    revision_of(path)
}

fn revision_of(database: &str) -> Result<u64> {
    let status = system::run("etcdutl", &["snapshot", "status", "--write-out=json", database])?;
    serde_json::from_str::<Value>(&status)?["revision"].as_u64().context("it has no revision")
}

/// Makes `folder` the data of a cluster whose only member is at `seat`. Its revisions go on from
/// beyond `past`, so that no client that watched takes a new one for one that it has seen.
pub fn restore(database: &str, folder: &str, seat: &Host, roll: &Roll, past: u64) -> Result<()> {
    let bump = REVISION_BUMP + past.saturating_sub(revision_of(database)?);
    let url = Urls(Store::Main).peer(seat);
    let flags = [
        format!("--data-dir={folder}"),
        format!("--name={seat}"),
        format!("--initial-cluster={seat}={url}"),
        format!("--initial-advertise-peer-urls={url}"),
        format!("--initial-cluster-token={}", roll.id()),
        format!("--bump-revision={bump}"),
    ];
    // A member's own database has no hash at its end. A snapshot's is for `verify`.
    let command = ["snapshot", "restore", database, "--mark-compacted", "--skip-hash-check"];
    let arguments: Vec<_> = command.into_iter().chain(flags.iter().map(String::as_str)).collect();
    system::run("etcdutl", &arguments)?;
    Ok(nix::unistd::syncfs(std::fs::File::open(folder)?)?)
}
