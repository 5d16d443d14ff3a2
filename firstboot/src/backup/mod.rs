//! A control plane's backups. An old one is removed only once a newer one has been verified.

mod bucket;

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fs_err::File;
use kimg_firstboot::config::Backups;
use kimg_firstboot::{archive, sigv4};
use time::OffsetDateTime;

use crate::etcd::gateway::Gateway;
use crate::etcd::seat::Seat;
use crate::etcd::snapshot;
use crate::{slots, system};

const FOLDER: &str = "/var/lib/kimg/backups";
const DRAFTS: &str = "/var/lib/kimg/backups/drafts";
const SUFFIX: &str = "backup";

/// What is left free for etcd, which needs 64 MB for each file of its log.
const HEADROOM: u64 = 256 << 20;

/// Held while a backup is taken or sent.
static UNSENT: Mutex<Option<PathBuf>> = Mutex::new(None);
static TROUBLE: Mutex<Option<String>> = Mutex::new(None);

/// The oldest comes first.
fn all() -> Vec<(OffsetDateTime, PathBuf)> {
    let paths = std::fs::read_dir(FOLDER).into_iter().flatten().flatten().map(|file| file.path());
    let backups = paths.filter(|path| path.extension() == Some(SUFFIX.as_ref()));
    let dated = |path: PathBuf| Some((path.metadata().ok()?.modified().ok()?.into(), path));
    let mut backups: Vec<_> = backups.filter_map(dated).collect();
    backups.sort();
    backups
}

/// When the newest was taken, and why the last attempt failed.
pub fn report() -> (Option<OffsetDateTime>, Option<String>) {
    (all().pop().map(|(taken, _)| taken), TROUBLE.lock().unwrap().clone())
}

pub fn names() -> Vec<String> {
    all().iter().filter_map(|(_, path)| Some(path.file_name()?.to_str()?.into())).collect()
}

pub fn path_of(name: &str) -> Result<PathBuf> {
    ensure!(names().iter().any(|it| it == name), "it has no backup of that name");
    Ok(Path::new(FOLDER).join(name))
}

/// One that does not reach the bucket is still a backup, and only a trouble to report.
pub fn take(seat: &Seat) -> Result<PathBuf> {
    let mut unsent = UNSENT.lock().unwrap();
    let outcome = write(seat);
    system::remove_folder(DRAFTS)?;
    let path =
        outcome.inspect_err(|error| *TROUBLE.lock().unwrap() = Some(format!("{error:#}")))?;
    let Backups { every, keep, .. } = seat.node.config.cluster.backup;
    let (mut times, mut others): (Vec<_>, Vec<_>) =
        all().into_iter().filter(|(_, other)| *other != path).unzip();
    while others.len() >= keep.into() {
        let position = least_useful(&times, every.duration());
        times.remove(position);
        system::remove(others.remove(position))?;
    }
    *unsent = send(seat, path.clone());
    Ok(path)
}

/// Of backups taken at these `times`, in order. A run of upgrades takes many in a row, which must
/// push out neither the first of them nor those from before it.
fn least_useful(times: &[OffsetDateTime], every: Duration) -> usize {
    let gap = |at: &usize| times[*at] - times[at - 1];
    let closest = (1..times.len().saturating_sub(1)).min_by_key(gap);
    closest.filter(|at| gap(at) < every / 10).unwrap_or(0)
}

/// Gives it back if it is yet to be sent.
fn send(seat: &Seat, path: PathBuf) -> Option<PathBuf> {
    let mut buckets = seat.node.config.cluster.backup.s3.iter();
    let sent = buckets.try_for_each(|it| bucket::upload(seat.node, it, &path));
    let sent = sent.context("it is on the node, but did not reach the bucket");
    *TROUBLE.lock().unwrap() = sent.as_ref().err().map(|error| format!("{error:#}"));
    sent.is_err().then_some(path)
}

fn write(seat: &Seat) -> Result<PathBuf> {
    let node = seat.node;
    let secrets = node.config.role.secrets().context("only a control plane takes backups")?;
    let gateway = Gateway::of_any_voter(seat)?;
    system::remove_folder(DRAFTS)?;
    system::private_folder(DRAFTS)?;
    let space = nix::sys::statvfs::statvfs(DRAFTS)?;
    let needed = 2 * gateway.status()?.bytes + HEADROOM;
    let free = space.blocks_available() * space.fragment_size();
    ensure!(
        free > needed,
        "the disk has {} MiB free, and a backup needs {}",
        free >> 20,
        needed >> 20
    );

    let (plain, sealed) = (format!("{DRAFTS}/snapshot"), format!("{DRAFTS}/sealed"));
    gateway.save_snapshot(&mut File::create(&plain)?)?;
    let facts = (snapshot::verify(&plain)?, slots::running()?.description);
    let mut out = File::create(&sealed)?;
    archive::seal(secrets, facts, &mut File::open(&plain)?, &mut out)?;
    out.sync_all()?;
    let (header, _) = archive::open(secrets, &mut File::open(&sealed)?, &mut std::io::sink())?;

    let (cluster, taken) = (&node.config.cluster.name, sigv4::timestamp(header.taken));
    let path = Path::new(FOLDER).join(format!("{cluster}-{taken}-{}.{SUFFIX}", node.name));
    fs_err::rename(sealed, &path)?;
    system::sync_folder(FOLDER).map(|()| path)
}

/// Takes one if it is due, after a pause that also lets a new cluster settle.
pub fn keep_to_schedule(seat: &Seat) -> Result<()> {
    let every = seat.node.config.cluster.backup.every.duration();
    std::thread::sleep((every / 2).min(Duration::from_secs(300)));
    let (last, trouble) = report();
    let is_due = last.is_none_or(|last| (OffsetDateTime::now_utc() - last).abs() >= every);
    let mut unsent = UNSENT.lock().unwrap();
    // Taking another for each try would soon push out all the older ones.
    if is_due || trouble.is_some() && unsent.is_none() {
        drop(unsent);
        return take(seat).map(drop);
    }
    *unsent = unsent.take().and_then(|path| send(seat, path));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_thinned_before_the_oldest_goes() {
        let minutes = |count: u64| Duration::from_secs(60 * count);
        let removed = |times: [u64; 5]| {
            least_useful(&times.map(|it| OffsetDateTime::UNIX_EPOCH + minutes(it)), minutes(60))
        };
        assert_eq!(removed([0, 60, 120, 180, 181]), 0);
        assert_eq!(removed([0, 60, 120, 121, 122]), 3);
        assert_eq!(removed([0, 60, 65, 66, 67]), 3);
        assert_eq!(removed([0, 60, 80, 140, 200]), 0);
    }
}
