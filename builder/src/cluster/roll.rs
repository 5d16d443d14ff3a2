//! Takes nodes through a reboot, in an order and at a pace that the cluster can bear.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use kimg_firstboot::config::{RoleName, Span};
use kimg_firstboot::progress::printable;
use kimg_firstboot::remote::{Attempt, Request, Status};
use serde::Serialize;

use super::session::Session;
use super::survey::{self, Member};
use super::{drain, quorum};
use crate::problem::Problem;
use crate::{parallel, progress};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Only the nodes of this pool. One in no pool is in that of its role
    #[arg(long)]
    pool: Vec<String>,
    /// Only this node
    #[arg(long)]
    node: Vec<String>,
    #[command(flatten)]
    pub batch: Batch,
    /// Give up on a node whose pods have not left after this long
    #[arg(long, value_name = "TIME", default_value = "10m")]
    drain_timeout: Span,
    /// How long a node has to be healthy again
    #[arg(long, value_name = "TIME", default_value = "10m")]
    pub boot_timeout: Span,
    /// Print what each node's turn took, as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Batch {
    /// How many of the workers may be out at once
    #[arg(long = "batch", value_name = "PERCENT", default_value = "20", value_parser = percent)]
    percent: usize,
}

fn percent(text: &str) -> Result<usize, &'static str> {
    let number = text.trim_end_matches('%').parse().ok().filter(|it| (1..=100).contains(it));
    number.ok_or("give a number from 1 to 100")
}

impl Batch {
    pub const ONE_BY_ONE: Self = Self { percent: 1 };

    /// Of `due`, which are of one role, those to take now.
    pub fn of<'a>(self, due: &'a [Member], all: &[Member]) -> &'a [Member] {
        let workers = all.iter().filter(|it| it.role == RoleName::Worker).count();
        let is_workers = due.first().is_some_and(|it| it.role == RoleName::Worker);
        &due[..due.len().min(if is_workers { (workers * self.percent / 100).max(1) } else { 1 })]
    }
}

pub const UPWARDS: [RoleName; 3] = [RoleName::Etcd, RoleName::ControlPlane, RoleName::Worker];

#[derive(Debug, Default, Serialize)]
pub struct Turn {
    pub node: String,
    pub drain_seconds: f64,
    pub reboot_seconds: f64,
}

impl Args {
    pub fn is_narrowed(&self) -> bool {
        !self.pool.is_empty() || !self.node.is_empty()
    }

    /// One that does not answer could be in any pool.
    pub fn chooses(&self, member: &Member) -> bool {
        let is_in_pool = member.status.as_ref().map_or(true, |it| self.pool.contains(&it.pool));
        !member.is_retired()
            && (self.pool.is_empty() || is_in_pool)
            && (self.node.is_empty() || self.node.iter().any(|word| member.is_called(word)))
    }

    /// Lets a node that an interrupted run left rebooting come back, and gives all as they then are.
    pub fn begin(&self, session: &Session) -> Result<Vec<Member>> {
        let marked = || {
            drain::nodes(session)
                .map(|all| Vec::from_iter(all.into_iter().filter(drain::is_marked)))
        };
        let is_down = !quorum::is_any_serving(&survey::of_listed(session.agents));
        let left = if session.consent.dry_run {
            Vec::new()
        } else {
            marked().or_else(|error| if is_down { Ok(Vec::new()) } else { Err(error) })?
        };
        let was_left =
            |member: &Member| left.iter().any(|node| member.is_called(drain::name_of(node)));
        let began = Instant::now();
        let members = session.wait("the last run", self.boot_limit(), || {
            let members = survey::of_all(session.agents, &[]);
            let is_busy = |it: &&Member| {
                it.status.as_ref().is_ok_and(|it| it.slots.is_on_trial)
                    || was_left(it) && it.trouble().is_some()
            };
            let busy = survey::names(members.iter().filter(is_busy));
            // One that never comes back is held back like any other.
            let is_over = session.consent.dry_run || began.elapsed() > self.boot_timeout.duration();
            Ok(if busy.is_empty() || is_over {
                Ok(members)
            } else {
                Err(format!("{busy} to come back"))
            })
        })?;
        for member in members.iter().filter(|it| was_left(it) && it.trouble().is_none()) {
            drain::uncordon(session, &member.to_string())?;
        }
        self.node.iter().try_for_each(|word| survey::pick(&members, word).map(drop))?;
        let has_nodes =
            |pool: &&String| members.iter().flat_map(|it| &it.status).any(|it| it.pool == **pool);
        if let Some(pool) = self.pool.iter().find(|pool| !has_nodes(pool)) {
            bail!(Problem::new(format!("no node is in the pool `{pool}`")).hint("check its name"));
        }
        Ok(members)
    }

    /// Enough for a trial to run out, and for the last image to boot.
    fn boot_limit(&self) -> Duration {
        2 * self.boot_timeout.duration() + Duration::from_secs(60)
    }

    /// Visits each node of `role` that `is_due`, also those that appear meanwhile.
    pub fn visit_all(
        &self,
        session: &Session,
        role: RoleName,
        is_due: impl Fn(&Member, &Status) -> bool,
        prepare: impl Fn(&Member) -> Result<Option<Attempt>> + Sync,
    ) -> Result<Vec<Turn>> {
        let mut turns: Vec<Turn> = Vec::new();
        loop {
            let all = survey::of_all(session.agents, &[]);
            let is_next = |it: &&Member| {
                let is_new = turns.iter().all(|turn| !it.is_called(&turn.node));
                it.role == role
                    && is_new
                    && self.chooses(it)
                    && it.status.as_ref().is_ok_and(|status| is_due(it, status))
            };
            let due: Vec<_> = all.iter().filter(is_next).cloned().collect();
            if due.is_empty() {
                return Ok(turns);
            }
            // With nowhere to go, evicted pods would only be down for longer.
            let has_refuge = all.iter().filter(|it| it.node.is_some()).count() > 1
                && quorum::is_any_serving(&all);
            let batch = self.batch.of(&due, &all);
            let visit = |member| self.visit(session, member, prepare(member)?, has_refuge);
            turns.extend(parallel::map(batch, batch.len(), visit)?);
        }
    }

    fn visit(
        &self,
        session: &Session,
        member: &Member,
        attempt: Option<Attempt>,
        has_refuge: bool,
    ) -> Result<Turn> {
        let mut turn = Turn { node: member.to_string(), ..Turn::default() };
        let (name, has_node) = (&turn.node, member.role != RoleName::Etcd);
        let make_way = || {
            await_spare(session, member, self.boot_timeout.duration())?;
            let began = Instant::now();
            if has_node && has_refuge {
                progress::note(format_args!("{name}: draining"));
                drain::drain(session, name, self.drain_timeout.duration())?;
            }
            let took = began.elapsed();
            await_spare(session, member, self.boot_timeout.duration()).map(|()| took)
        };
        let uncordon = || if has_node { drain::uncordon(session, name) } else { Ok(()) };
        turn.drain_seconds = make_way().or_else(|error| uncordon().and(Err(error)))?.as_secs_f64();

        let began = Instant::now();
        let status = self.reboot(session, member, attempt.clone())?;
        turn.reboot_seconds = began.elapsed().as_secs_f64();
        uncordon()?;
        let Some(running) = status.map(|it| it.slots.running) else { return Ok(turn) };
        if let Some(failed) = attempt.map(|it| it.image).filter(|image| *image != running.id) {
            let cause =
                format!("{name} did not become healthy on {failed}, and went back to {running}");
            bail!(
                Problem::new(cause)
                    .hint(format!("`kimg cluster logs CLUSTER.toml {name} --failed` says why"))
            );
        }
        progress::note(format_args!(
            "{name}: healthy on {running}, after {:.0} s",
            turn.reboot_seconds
        ));
        Ok(turn)
    }

    /// `None` for a worker that has left the cluster meanwhile.
    fn reboot(
        &self,
        session: &Session,
        member: &Member,
        attempt: Option<Attempt>,
    ) -> Result<Option<Status>> {
        let (agents, name) = (session.agents, member.to_string());
        let has_left = || {
            let node = || session.object("GET", &drain::path_of(&name), Default::default());
            member.role == RoleName::Worker && node().is_ok_and(|node| node.is_none())
        };
        progress::note(format_args!("{name}: rebooting"));
        let asked = member.ask_status(agents).and_then(|before| {
            agents.ask::<()>(&member.host, &Request::Reboot(attempt)).map(|()| before.boot_id)
        });
        if asked.is_err() && has_left() {
            return Ok(None);
        }
        let last_boot = asked.context(name.clone())?;
        session.wait(&name, self.boot_limit(), || {
            Ok(match member.ask_status(agents) {
                Err(_) if has_left() => Ok(None),
                Err(_) => Err("it to answer".into()),
                Ok(status) if status.boot_id == last_boot => Err("it to go down".into()),
                Ok(Status { trouble: Some(trouble), .. }) => {
                    Err(format!("it to be healthy ({trouble})"))
                }
                Ok(status) => Ok(Some(status)),
            })
        })
    }
}

pub fn await_spare(session: &Session, member: &Member, limit: Duration) -> Result<()> {
    let can_spare = || match member.role {
        RoleName::Worker => Ok(Ok(())),
        _ => Ok(quorum::can_spare(&survey::of_listed(session.agents), &member.host)),
    };
    session.wait(&member.to_string(), limit, can_spare)
}

/// Fails, naming each node for which `complaint` has one.
pub fn check_end(members: &[Member], complaint: impl Fn(&Member) -> Option<String>) -> Result<()> {
    let complaints =
        members.iter().filter_map(|it| Some(format!("{it} ({})", printable(&complaint(it)?))));
    let complaints: Vec<_> = complaints.collect();
    if complaints.is_empty() {
        return Ok(());
    }
    let hint = "bring each back or `kimg cluster remove` it, then run this again";
    bail!(Problem::new(format!("held back: {}", complaints.join(", "))).hint(hint))
}

pub fn reboot(session: &Session, args: &Args) -> Result<Vec<Turn>> {
    let members = args.begin(session)?;
    let chosen: Vec<_> = members.into_iter().filter(|it| args.chooses(it)).collect();
    let mut turns = Vec::new();
    if session
        .consent
        .to(&format!("drain and reboot, in this order: {}", survey::names(&chosen)))?
    {
        let is_due = |member: &Member, _: &Status| is_among(member, &chosen);
        for role in UPWARDS {
            turns.extend(args.visit_all(session, role, is_due, |_| Ok(None))?);
        }
        let was_missed = |it: &Member| {
            is_among(it, &chosen) && turns.iter().all(|turn| !it.is_called(&turn.node))
        };
        check_end(&survey::of_all(session.agents, &[]), |it| {
            was_missed(it).then(|| it.trouble().unwrap_or("it came too late".into()))
        })?;
    }
    Ok(turns)
}

fn is_among(member: &Member, others: &[Member]) -> bool {
    others.iter().any(|it| it.host == member.host)
}
