//! `kimg cluster restore`: one node starts the cluster anew, and the others join it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kimg_firstboot::archive::{self, Header};
use kimg_firstboot::config::{Edition, Keys, Secrets};
use kimg_firstboot::remote::{Payload, Request};
use kimg_firstboot::standing::{Stage, Standing};
use tempfile::NamedTempFile;
use time::OffsetDateTime;

use super::session::{PATIENCE, Session};
use super::survey::{self, Member};
use super::upgrade::skew;
use super::{apply, configure, quorum};
use crate::problem::Problem;
use crate::progress;

const RECOVERY: Duration = Duration::from_secs(900);

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Go back to this backup [default: go on from a member that has survived]
    #[arg(long, value_name = "FILE")]
    snapshot: Option<PathBuf>,
    /// The node to start from [default: the survivor that is furthest on]
    #[arg(long, value_name = "NODE")]
    from: Option<String>,
}

pub struct Backup {
    header: Header,
    keys: Keys,
    snapshot: NamedTempFile,
}

impl Args {
    pub fn open(&self, secrets: &Secrets) -> Result<Option<Backup>> {
        let open = |path: &Path| {
            let (mut file, mut snapshot) = (fs_err::File::open(path)?, NamedTempFile::new()?);
            let (header, keys) =
                archive::open(secrets, &mut file, &mut snapshot).with_context(|| {
                    Problem::new(format!("nothing was restored from {}", path.display()))
                        .hint("give another backup")
                })?;
            Ok(Backup { header, keys, snapshot })
        };
        self.snapshot.as_deref().map(open).transpose()
    }
}

fn standing(member: &Member) -> Option<&Standing> {
    member.status.as_ref().ok()?.standing.as_ref()
}

fn generation(member: &Member) -> Option<u64> {
    standing(member)?.roll().map(|roll| roll.generation)
}

pub fn run(session: &Session, args: &Args, backup: Option<Backup>) -> Result<()> {
    let (agents, mut listed) = (session.agents, survey::of_listed(session.agents));
    listed.retain(|it| it.status.is_ok() && !it.is_retired());
    let seats = listed.iter().filter(|it| agents.cluster().etcd_seats().contains(&it.host));
    let mut seats: Vec<_> = seats.cloned().collect();
    if let Some(word) = &args.from {
        seats = vec![survey::pick(&seats, word)?.clone()];
    }
    let newest = listed.iter().filter_map(generation).max().unwrap_or_default();
    let (source, loss) = match &backup {
        Some(backup) => (
            check_backup(&seats, backup)?,
            format!("the backup of {}", backup.header.taken.truncate_to_second()),
        ),
        None if listed.iter().any(quorum::has_healthy_etcd) => {
            progress::note("etcd has a quorum, so there is nothing to restore");
            return if newest > 0 && !session.consent.dry_run {
                await_all(session, newest)
            } else {
                Ok(())
            };
        }
        None => (survivor(&seats, newest)?, "what it had received".into()),
    };
    let plan = format!(
        "start the cluster anew on {source}, from {loss}. Later writes are lost, and each member's data is set aside"
    );
    if !session.consent.to(&plan)? {
        return Ok(());
    }

    let keys =
        agents.current.keys.clone().into_iter().chain(backup.as_ref().map(|it| it.keys.clone()));
    let mut edition = Edition { keys: keys.reduce(Keys::joined), ..agents.current.clone() };
    // Blank nodes have the settings of their user-data, which may be from before an `apply`.
    if agents.wanted.revision > edition.settings.revision {
        edition = apply::edition_of(agents, &edition)?;
        edition.settings.revision = agents.wanted.revision;
    }
    for member in &listed {
        configure::impose(session, member, &edition)?;
    }
    // Later than any restore by an operator whose clock was right, even one that no node here knows of.
    let generation = (newest + 1).max(OffsetDateTime::now_utc().unix_timestamp().unsigned_abs());
    let payload = backup.as_ref().map(|it| Payload::of_file(it.snapshot.path())).transpose()?;
    let request = Request::Restore { generation };
    agents.exchange::<()>(
        &source.host,
        &request,
        payload.unwrap_or_default(),
        &mut std::io::sink(),
    )?;
    await_all(session, generation)?;
    configure::publish(session, &edition)
}

fn check_backup<'a>(seats: &'a [Member], backup: &Backup) -> Result<&'a Member> {
    let source = seats.first().context("no node that runs etcd answers")?;
    let image = &source.status.as_ref().ok().context("it does not answer")?.slots.running;
    for (component, lead) in [("etcd", 0), ("kubernetes", 1)] {
        let (theirs, own) = (
            skew::minor(&backup.header.image, component),
            skew::minor(&image.description, component),
        );
        let cause = format!("the backup is from a newer {component} than {source} has");
        let fits = theirs.zip(own).is_none_or(|(theirs, own)| theirs <= own + lead);
        ensure!(
            fits,
            Problem::new(cause).hint("boot the nodes from the image that the cluster last had")
        );
    }
    Ok(source)
}

fn survivor(seats: &[Member], newest: u64) -> Result<&Member> {
    let has_data = |it: &&Member| matches!(standing(it), Some(Standing::Pinned(roll, Stage::Voter)) if roll.generation == newest);
    let revision =
        |it: &Member| Some(it.status.as_ref().ok()?.etcd.as_ref()?.revision).filter(|it| *it > 0);
    match &seats.iter().filter(has_data).collect::<Vec<_>>()[..] {
        [] => bail!(
            Problem::new("no node that answers has the cluster's data").hint("give --snapshot")
        ),
        [only] => Ok(only),
        several if several.iter().all(|it| revision(it).is_some()) => {
            Ok(several.iter().max_by_key(|it| revision(it)).expect("there are several"))
        }
        several => {
            let cause = format!(
                "nothing tells which of {} is furthest on",
                survey::names(several.iter().copied())
            );
            bail!(Problem::new(cause).hint("choose one with --from"))
        }
    }
}

/// Nodes that are down join when they return.
fn await_all(session: &Session, wanted: u64) -> Result<()> {
    let is_back = |it: &Member| {
        generation(it) == Some(wanted) && it.status.as_ref().is_ok_and(|it| it.trouble.is_none())
    };
    let first: Vec<_> = session.wait("the restore", PATIENCE, || {
        let listed = survey::of_listed(session.agents);
        let has_begun = listed.iter().any(|it| generation(it) == Some(wanted));
        Ok(if has_begun { Ok(listed) } else { Err("it to begin".into()) })
    })?;
    let absent = session.wait("the restore", RECOVERY, || {
        let listed = survey::of_listed(session.agents);
        // An agent is silent for a moment as it starts over.
        let was_up =
            |it: &Member| first.iter().any(|other| other.host == it.host && other.status.is_ok());
        let (up, absent): (Vec<_>, Vec<_>) = listed
            .into_iter()
            .partition(|it| !it.is_retired() && (it.status.is_ok() || was_up(it)));
        Ok(match up.iter().find(|it| !is_back(it)) {
            Some(late) => {
                Err(format!("{late} ({})", late.trouble().unwrap_or("it has the old data".into())))
            }
            None => Ok(absent),
        })
    })?;
    if !absent.is_empty() {
        progress::note(format_args!(
            "{} will join on returning, or on being replaced",
            survey::names(&absent)
        ));
    }
    progress::note("restored");
    Ok(())
}
