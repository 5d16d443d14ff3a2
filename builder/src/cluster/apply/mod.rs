//! `kimg cluster apply`: rolls a changed cluster file through the nodes.

mod difference;
mod marks;
mod revision;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::{Edition, Host, RoleName, Settings};
use kimg_firstboot::progress::printable;

use super::agents::Agents;
use super::roll::{self, UPWARDS};
use super::session::Session;
use super::survey::{self, Member};
use super::{addons, configure, node_config, quorum};
use crate::problem::Problem;
use crate::progress;

pub fn run(session: &Session, file: &Path, args: &configure::Args) -> Result<()> {
    let agents = session.agents;
    ensure!(agents.is_heard, survey::silence());
    let (old, members) = (&agents.current, survey::of_all(agents, &[]));
    let mut new = edition_of(agents, old)?;
    let (mut lines, is_same) = (difference::lines(&old.settings, &new.settings)?, new == *old);
    lines.extend((new.passwords != old.passwords).then(|| "~ a password".into()));
    new.settings.revision =
        revision::decide(agents.wanted.revision, old.settings.revision, is_same)?;
    check(&members, &old.settings, &new.settings)?;

    let due = members.iter().filter(|it| configure::lacking(it, &new).is_some());
    let due = survey::names(due.filter(|it| !departs(&it.host, &old.settings, &new.settings)));
    let plan: String = lines.iter().map(|line| printable(line) + "\n").collect();
    let plan = format!("{plan}give revision {} to: {due}", new.settings.revision);
    if (session.consent.dry_run || !due.is_empty()) && !session.consent.to(&plan)? {
        return Ok(());
    }
    // Before any node has it, or this copy would look stale to the next run.
    if new.settings.revision != agents.wanted.revision {
        revision::record(file, new.settings.revision)?;
        progress::note(format_args!(
            "{} is now at revision {}: commit it",
            file.display(),
            new.settings.revision
        ));
    }
    for reason in difference::outdates_user_data(&old.settings, &new.settings) {
        progress::note(format_args!("note: replace stored user-data: {reason}"));
    }
    let addons = addons::Before::of(&members);
    let mark = || marks::update_all(session, &old.settings, &new.settings);
    if quorum::is_any_serving(&members) {
        mark()?;
    }
    let rolled = args.roll(session, &UPWARDS, &new);
    rolled
        .or_else(|error| take_back_revision(agents, file, new.settings.revision).and(Err(error)))?;
    mark()?;
    configure::publish(session, &new)?;

    configure::check_end(session, &roll::UPWARDS, &new)?;
    addons.await_recovery(session)?;
    progress::note(format_args!("every node has revision {}", new.settings.revision));
    Ok(())
}

/// `old`, with what the cluster file says.
pub fn edition_of(agents: &Agents, old: &Edition) -> Result<Edition> {
    let settings = Settings {
        revision: old.settings.revision,
        cni: agents.wanted.cni.or(old.settings.cni),
        ..agents.wanted.for_pools(|_| true)
    };
    let passwords = node_config::passwords(&settings, RoleName::ControlPlane)?;
    Ok(Edition { passwords, settings, ..old.clone() })
}

/// If no node has taken it, the number would let this copy overrule someone else's next change.
fn take_back_revision(agents: &Agents, file: &Path, new: u32) -> Result<()> {
    let is_without = |it: &Member| it.status.as_ref().is_ok_and(|it| it.revision < new);
    if agents.wanted.revision < new && survey::of_listed(agents).iter().all(is_without) {
        revision::record(file, agents.wanted.revision)?;
        progress::note(format_args!("{} is back at its last revision", file.display()));
    }
    Ok(())
}

fn departs(host: &Host, old: &Settings, new: &Settings) -> bool {
    let lists = |it: &Settings| it.control_plane.contains(host) || it.etcd.contains(host);
    lists(old) && !lists(new)
}

fn check(members: &[Member], old: &Settings, new: &Settings) -> Result<()> {
    old.check_change(new).with_context(|| {
        Problem::new("nothing was applied").hint("put that back, or make a new cluster")
    })?;
    let voters = quorum::voters(members);
    for member in members.iter().filter(|it| !it.is_retired()) {
        let is_there = member.node.is_some() || voters.contains(&member.host);
        let unlisted =
            Problem::new(format!("{member} is in the cluster, and no longer in its file"));
        let hint = format!("run `kimg cluster remove CLUSTER.toml {member}` first");
        ensure!(!(is_there && departs(&member.host, old, new)), unlisted.hint(hint));
        let Ok(status) = &member.status else { continue };
        let is_roles = status.pool == member.role.as_str();
        let orphan = Problem::new(format!(
            "{member} is in the pool `{}`, which the file lacks",
            status.pool
        ));
        ensure!(
            is_roles || new.pools.contains_key(&status.pool),
            orphan.hint("remove the pool's nodes first")
        );
        let is_promoted = member.role != RoleName::Worker
            && !old.control_plane.contains(&member.host)
            && !old.etcd.contains(&member.host);
        let promoted = Problem::new(format!("{member} is a worker, and cannot change its role"));
        ensure!(!is_promoted, promoted.hint("`kimg cluster reset` it first"));
    }
    Ok(())
}
