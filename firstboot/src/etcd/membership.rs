//! Gathers what the founding and joining rules need to know, and does as they decide.

use std::net::TcpStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kimg_firstboot::config::{Component, Host, Secrets};
use kimg_firstboot::pki::random;
use kimg_firstboot::remote::{self, Client, Peer, Request};
use kimg_firstboot::standing::{Candidate, Nonce, Roll, Stage, Standing};
use time::OffsetDateTime;

use super::awaited::Awaited;
use super::founding::{self, Permit};
use super::gateway::Gateway;
use super::joining::{self, View};
use super::{data, is_healthy};
use crate::plan::Node;
use crate::record::Record;
use crate::step::{Poll, Step};
use crate::{host, services};

/// How long another node's learner may be silent before it is taken for dead.
const LEARNER_PATIENCE: Duration = Duration::from_secs(20);

pub struct Membership<'a> {
    node: &'a Node<'a>,
    pub seat: Host,
    pub secrets: &'a Secrets,
    found_until: OffsetDateTime,
    permitted_by_operator: AtomicBool,
    peers: Client,
    /// What is on disk. Until that is known to be sound, peers get no answer.
    standing: Mutex<Option<Standing>>,
}

impl<'a> Membership<'a> {
    pub fn new(
        node: &'a Node,
        seat: Host,
        secrets: &'a Secrets,
        found_until: OffsetDateTime,
    ) -> Result<Self> {
        let peers = Client::of_control_planes(secrets)?;
        let (permitted_by_operator, standing) = Default::default();
        Ok(Self { node, seat, secrets, found_until, permitted_by_operator, peers, standing })
    }

    pub fn as_peer(&self) -> Option<Peer> {
        let standing = self.standing.lock().unwrap().clone()?;
        Some(Peer { seat: self.seat.clone(), name: self.node.name.clone(), standing })
    }

    fn standing(&self) -> Standing {
        self.as_peer().expect("`settle` comes first").standing
    }

    pub fn permit(&self, nonce: Nonce) -> Result<()> {
        let standing = self.as_peer().map(|peer| peer.standing);
        let is_meant = matches!(standing, Some(Standing::Blank(own)) if own.nonce == nonce);
        ensure!(is_meant, "this is no longer the blank node that was asked");
        self.permitted_by_operator.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn record(&self, standing: Standing) -> Result<()> {
        Record::of(self.node, Some(standing.clone())).save()?;
        *self.standing.lock().unwrap() = Some(standing);
        Ok(())
    }

    /// Waits until this node has a member, which etcd may then be started as.
    pub fn settle(&self, step: &Step) -> Result<(Roll, Stage)> {
        self.recall()?;
        let mut silent_learner = None;
        step.wait(|| {
            loop {
                let awaited = match self.standing() {
                    Standing::Blank(own) => self.found(&own)?,
                    Standing::Pinned(roll, Stage::Outside) => {
                        self.join(step, roll, &Stage::Outside, &mut silent_learner)?
                    }
                    Standing::Pinned(roll, stage) => return Ok(Poll::Ready((roll, stage))),
                };
                if let Some(awaited) = awaited {
                    return Ok(Poll::Pending(awaited));
                }
            }
        })
    }

    /// Whether the running etcd is a healthy voter. A learner is promoted on the way.
    pub fn tend(&self, step: &Step) -> Result<Poll<()>> {
        let Standing::Pinned(roll, stage) = self.standing() else { bail!("this node is blank") };
        ensure!(stage != Stage::Outside, "this node's member was removed, so it joins again");
        if matches!(stage, Stage::Founder | Stage::Voter) && is_healthy() {
            if stage == Stage::Founder {
                self.record(Standing::Pinned(roll, Stage::Voter))?;
            }
            return Ok(Poll::Ready(()));
        }
        let awaited = self.join(step, roll, &stage, &mut None)?;
        Ok(Poll::Pending(awaited.unwrap_or_else(|| Awaited::OwnMember.to_string())))
    }

    /// Squares the record with etcd's data.
    fn recall(&self) -> Result<()> {
        let recorded = Record::load()?.and_then(|record| record.standing);
        let blank = || Standing::blank(Nonce(random()));
        let standing = match recorded.clone() {
            None | Some(Standing::Blank(_)) if data::is_present()? => bail!(
                "/var/lib/etcd holds data, but /var/lib/kimg/node.json does not account for it. The \
                 data is untouched: put that file back, or write the image to the disk again"
            ),
            None => blank(),
            // No client has written to it, and etcd may be unable to start from it.
            Some(Standing::Pinned(_, Stage::Founder)) if self.node.is_alone() => {
                data::set_aside()?;
                blank()
            }
            Some(Standing::Pinned(..)) if self.node.is_alone() && !data::has_log()? => bail!(
                "this node has held a cluster, but /var/lib/etcd is empty. Put etcd's data back, or \
                 write the image to the disk again to start afresh"
            ),
            Some(Standing::Pinned(roll, stage)) => {
                Standing::Pinned(roll, joining::after_restart(stage, data::has_log()?))
            }
            Some(candidate) => candidate,
        };
        if !standing.is_member() && standing.roll().is_some() {
            services::stop(Component::Etcd)?;
        }
        if recorded.as_ref() != Some(&standing) {
            return self.record(standing);
        }
        *self.standing.lock().unwrap() = recorded;
        Ok(())
    }

    /// Takes one step, or says what is awaited.
    fn found(&self, own: &Candidate) -> Result<Option<String>> {
        let permit = match OffsetDateTime::now_utc() {
            now if now < self.secrets.earliest() => Permit::Unknown,
            now if now < self.found_until => Permit::Holds,
            _ if self.permitted_by_operator.load(Ordering::Relaxed) => Permit::Holds,
            _ => Permit::Ended,
        };
        match founding::decide(own, &self.ask_seats(), permit) {
            founding::Decision::Record(standing) => self.record(standing)?,
            founding::Decision::Redraw => {
                self.record(Standing::Blank(Candidate { nonce: Nonce(random()), ..own.clone() }))?;
            }
            founding::Decision::Wait(Awaited::Permit) => bail!(Awaited::Permit),
            founding::Decision::Wait(awaited) => return Ok(Some(awaited.to_string())),
        }
        Ok(None)
    }

    /// Takes one step, or says what is awaited.
    fn join(
        &self,
        step: &Step,
        roll: Roll,
        stage: &Stage,
        silent_learner: &mut Option<(joining::MemberId, Instant)>,
    ) -> Result<Option<String>> {
        let seats = self.ask_seats();
        let voters = founding::seats_where(&seats, |peer| {
            let voter = Standing::Pinned(roll.clone(), Stage::Voter);
            peer.is_some_and(|peer| peer.seat != self.seat && peer.standing == voter)
        });
        let quorum = voters.iter().find_map(|seat| Gateway::open(seat, self.secrets).ok());
        let (gateway, members) = quorum.unzip();

        let silent = members.iter().flatten().find(|member| member.is_learner && !member.answers);
        let same = silent_learner.filter(|(id, _)| silent.is_some_and(|member| member.id == *id));
        *silent_learner = same.or(silent.map(|member| (member.id, Instant::now())));
        let view = View {
            seat: &self.seat,
            seats: &seats,
            members: members.as_deref(),
            learner_is_overdue: same.is_some_and(|(_, since)| since.elapsed() > LEARNER_PATIENCE),
        };

        let gateway = || gateway.as_ref().context("no quorum");
        let next = match joining::decide(&roll, stage, &view) {
            joining::Decision::Wait(awaited) => return Ok(Some(awaited.to_string())),
            joining::Decision::Record(stage) => Ok(Some(stage)),
            joining::Decision::Promote(own) => gateway()?.promote(own).map(|()| None),
            joining::Decision::Remove(dead) => gateway()?.remove(dead).map(|()| {
                step.note(&format!("removed the dead etcd member {:x}", dead.0));
                None
            }),
            joining::Decision::Enrol => {
                data::set_aside()?;
                gateway()?.add_learner(&self.seat).map(|seats| Some(Stage::Learner(seats)))
            }
        };
        match next {
            Ok(Some(stage)) => self.record(Standing::Pinned(roll, stage)).map(|()| None),
            Ok(None) => Ok(None),
            // etcd refuses every change that is early or unsafe.
            Err(refusal) => Ok(Some(format!("etcd to change its members ({refusal:#})"))),
        }
    }

    fn ask_seats(&self) -> Vec<(Host, Option<Peer>)> {
        let seats = &self.node.config.cluster.control_plane;
        thread::scope(|scope| {
            let asking: Vec<_> = seats.iter().map(|seat| scope.spawn(|| self.ask(seat))).collect();
            let answers = asking.into_iter().map(|thread| thread.join().ok().flatten());
            seats.iter().cloned().zip(answers).collect()
        })
    }

    fn ask(&self, seat: &Host) -> Option<Peer> {
        if *seat == self.seat {
            return self.as_peer();
        }
        let address = (*host::resolve(seat).first()?, remote::PORT).into();
        let stream = TcpStream::connect_timeout(&address, Duration::from_secs(1)).ok()?;
        // Two names may lead to one machine, which must not count twice.
        let peer: Option<Peer> = self.peers.ask(stream, &Request::Peer).ok()?;
        peer.filter(|peer| peer.seat == *seat)
    }
}
