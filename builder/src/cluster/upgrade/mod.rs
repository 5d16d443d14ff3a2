//! `kimg cluster upgrade`: all is checked and staged before any node is disturbed.

pub mod skew;
mod stage;

use std::path::PathBuf;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, bail, ensure};
use kimg_firstboot::config::RoleName;
use kimg_firstboot::image::Image;
use kimg_firstboot::progress::printable;
use kimg_firstboot::remote::{Attempt, Status};
use serde::Serialize;

use self::skew::Move;
use self::stage::Stager;
use super::roll::{self, Turn, UPWARDS};
use super::session::{PATIENCE, Session};
use super::survey::{self, Member};
use super::{addons, backup, quorum};
use crate::format::update::UpdateFile;
use crate::problem::Problem;
use crate::{parallel, progress};

const STAGED_AT_ONCE: usize = 8;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// What `kimg build --format update` wrote
    #[arg(long, value_name = "NAME.update", required_unless_present = "rollback")]
    image: Option<PathBuf>,
    /// Go back to what each node ran before its last upgrade
    #[arg(long, conflicts_with = "image")]
    rollback: bool,
    /// Try an image again that has failed
    #[arg(long)]
    retry: bool,
    #[command(flatten)]
    pub roll: roll::Args,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub bytes_moved: u64,
    pub turns: Vec<Turn>,
}

pub struct Upgrade<'a> {
    args: &'a Args,
    /// A rollback has none.
    stager: Option<Stager>,
}

impl<'a> Upgrade<'a> {
    pub fn new(args: &'a Args) -> Result<Self> {
        Ok(Self {
            args,
            stager: args.image.as_deref().map(UpdateFile::open).transpose()?.map(Stager::new),
        })
    }

    /// The image that a node is yet to boot. Unless it is singled out, it keeps to its recipe's name.
    fn target<'s>(
        &'s self,
        member: &Member,
        Status { slots, .. }: &'s Status,
    ) -> Option<&'s Image> {
        let target = match &self.stager {
            Some(stager) => Some(&stager.update.header.image).filter(|it| {
                self.args.roll.is_narrowed()
                    || it.description.name == slots.running.description.name
            }),
            None => slots.spare.as_ref().filter(|_| slots.can_go_back),
        };
        target.filter(|it| self.args.roll.chooses(member) && it.id != slots.running.id)
    }

    fn is_due(&self, member: &Member) -> bool {
        member.status.as_ref().is_ok_and(|status| self.target(member, status).is_some())
    }

    pub fn run(&self, session: &Session) -> Result<Report> {
        let members = self.args.roll.begin(session)?;
        let goes_down = self.check(&members)?;
        let mut roles = UPWARDS;
        if goes_down {
            roles.reverse();
        }
        let of_role = |role| members.iter().filter(move |it| it.role == role && self.is_due(it));
        let due: Vec<_> = roles.into_iter().flat_map(of_role).collect();
        let (mut report, addons) = (Report::default(), addons::Before::of(&members));
        if !due.is_empty() {
            if !session.consent.to(&self.describe(&due))? {
                return Ok(report);
            }
            progress::note(format_args!("took the backup {}", backup::take(session.agents, None)?));
            parallel::map(due, STAGED_AT_ONCE, |member| self.stage(session, member))?;
            for role in roles {
                let is_due = |member: &Member, _: &Status| self.is_due(member);
                report.turns.extend(
                    self.args
                        .roll
                        .visit_all(session, role, is_due, |it| self.prepare(session, it))?,
                );
                // The next role's versions were checked against this one's end.
                self.check_end(session, |it| it.role == role)?;
                if role == RoleName::ControlPlane {
                    addons.await_recovery(session)?;
                }
            }
        }
        self.check_end(session, |_| true)?;
        if !session.consent.dry_run {
            addons.await_recovery(session)?;
        }
        report.bytes_moved =
            self.stager.as_ref().map_or(0, |it| it.bytes_moved.load(Ordering::Relaxed));
        progress::note(if report.turns.is_empty() { "no node needs a change" } else { "done" });
        Ok(report)
    }

    /// Gives whether Kubernetes goes back, so that workers must go first.
    fn check(&self, members: &[Member]) -> Result<bool> {
        let mut moves = Vec::new();
        for (member, status) in members.iter().filter_map(|it| Some((it, it.status.as_ref().ok()?)))
        {
            let (from, target) = (&status.slots.running, self.target(member, status));
            let data = status.etcd.as_ref().map(|etcd| &*etcd.cluster_version);
            let (from, to) = (&from.description, &target.unwrap_or(from).description);
            moves.push(Move { node: member.to_string(), role: member.role, data, from, to });
            let Some(update) = self.stager.as_ref().map(|it| &it.update.header) else { continue };
            if status.slots.failed.contains(&update.image.id) && !self.args.retry {
                let hint = format!(
                    "see `kimg cluster logs CLUSTER.toml {member} --failed`, or add --retry"
                );
                bail!(
                    Problem::new(format!("{} has failed on {member} before", update.image))
                        .hint(hint)
                );
            }
            if let Some(room) =
                status.slots.room.filter(|room| target.is_some() && *room < update.slot_bytes())
            {
                let cause = format!(
                    "the image takes {} MiB, and {member}'s slots have {}",
                    update.slot_bytes() >> 20,
                    room >> 20
                );
                bail!(Problem::new(cause).hint(
                    "make it smaller, or replace the node with one that has a larger `slot_size`"
                ));
            }
        }
        if let Some(image) = self.stager.as_ref().map(|it| &it.update.header.image) {
            let name = &image.description.name;
            let stranger = Problem::new(format!("no node runs an image called `{name}`"));
            let is_known = moves.iter().any(|it| it.to.name == *name);
            ensure!(is_known, stranger.hint("choose the nodes that are to, with --pool or --node"));
        }
        skew::check(&moves)?;
        let goes_down =
            |it: &Move| skew::minor(it.to, "kubernetes") < skew::minor(it.from, "kubernetes");
        Ok(moves.iter().any(goes_down))
    }

    fn describe(&self, due: &[&Member]) -> String {
        let line = |member: &&Member| {
            let status = member.status.as_ref().ok()?;
            Some(format!("{member}: {} -> {}", status.slots.running, self.target(member, status)?))
        };
        let lines = due.iter().filter_map(line).map(|line| format!("\n  {}", printable(&line)));
        format!("drain and reboot, in this order:{}", String::from_iter(lines))
    }

    /// A node that runs from memory gets whatever it netboots.
    fn stage(&self, session: &Session, member: &Member) -> Result<()> {
        let has_slots = member.status.as_ref().is_ok_and(|it| it.slots.room.is_some());
        self.stager.iter().filter(|_| has_slots).try_for_each(|it| it.stage(session.agents, member))
    }

    fn prepare(&self, session: &Session, member: &Member) -> Result<Option<Attempt>> {
        self.stage(session, member)?;
        let status = member.status.as_ref().ok().context("it does not answer")?;
        let (target, listed) = (
            self.target(member, status).context("it is not due")?,
            survey::of_listed(session.agents),
        );
        let voters = quorum::voters(&listed);
        let others = listed.iter().filter(|it| it.host != member.host && voters.contains(&it.host));
        let others = others.flat_map(|it| &it.status).map(|it| &it.slots.running.description);
        Ok(status.slots.room.map(|_| Attempt {
            image: target.id,
            patience: self.args.roll.boot_timeout,
            is_one_way: member.role != RoleName::Worker
                && status.etcd.is_some()
                && skew::is_one_way(&status.slots.running.description, &target.description, others),
            is_rollback: self.args.rollback,
        }))
    }

    fn check_end(&self, session: &Session, counts: impl Fn(&Member) -> bool) -> Result<()> {
        let is_unwell = |it: &&Member| {
            let image = self.stager.as_ref().map(|it| it.update.header.image.id);
            let has_it = |it: &Status| Some(it.slots.running.id) == image && it.trouble.is_some();
            counts(it) && self.args.roll.chooses(it) && it.status.as_ref().is_ok_and(has_it)
        };
        let members = session.wait("the new image", PATIENCE, || {
            let members = survey::of_all(session.agents, &[]);
            let unwell = survey::names(members.iter().filter(is_unwell));
            let is_over = unwell.is_empty() || session.consent.dry_run;
            Ok(if is_over { Ok(members) } else { Err(format!("{unwell} to be healthy")) })
        })?;
        roll::check_end(&members, |member| match &member.status {
            _ if !counts(member) || !self.args.roll.chooses(member) => None,
            Ok(status) => {
                self.target(member, status).map(|_| format!("it runs {}", status.slots.running))
            }
            Err(_) => member.trouble(),
        })
    }
}
