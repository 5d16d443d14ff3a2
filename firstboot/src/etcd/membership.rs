//! Gathers what the founding and joining rules need to know, and does as they decide.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kimg_firstboot::config::{Host, Store};
use kimg_firstboot::pki::random;
use kimg_firstboot::remote::Peer;
use kimg_firstboot::standing::{Candidate, Nonce, Roll, Stage, Standing};

use super::awaited::Awaited;
use super::data::Data;
use super::gateway::Gateway;
use super::joining::{self, View};
use super::seat::Seat;
use super::{founding, is_healthy, witness};
use crate::record::Record;
use crate::services;
use crate::step::{Poll, Step};

/// How long another node's learner may be silent before it is taken for dead.
const LEARNER_PATIENCE: Duration = Duration::from_secs(20);

/// This node's part in one etcd cluster.
pub struct Membership<'a> {
    pub seat: &'a Seat<'a>,
    pub store: Store,
}

impl Membership<'_> {
    fn standing(&self) -> Standing {
        self.seat.standing(self.store).expect("`settle` comes first")
    }

    fn record(&self, standing: Standing) -> Result<()> {
        self.seat.record(self.store, standing)
    }

    fn ask_seats(&self) -> Vec<(Host, Option<Peer>)> {
        self.seat.ask_each(self.seat.node.config.cluster.etcd_seats(), self.store)
    }

    /// Waits until this node has a member, which etcd may then be started as.
    pub fn settle(&self, step: &Step) -> Result<(Roll, Stage)> {
        self.recall()?;
        let mut silent_learner = None;
        step.wait(|| {
            loop {
                let awaited = match self.standing() {
                    Standing::Blank(own) => self.found(&own)?,
                    Standing::Pinned(_, Stage::Outside) if self.are_events_lost() => {
                        Data(self.store).set_aside()?;
                        self.record(Standing::blank(Nonce(random()))).map(|()| None)?
                    }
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

    /// Events are worth less than the API, which does not start without their store.
    fn are_events_lost(&self) -> bool {
        let is_empty = |peer: &Peer| !peer.standing.is_member();
        self.store == Store::Events
            && self.ask_seats().iter().all(|(_, peer)| peer.as_ref().is_some_and(is_empty))
    }

    /// Whether the running etcd is a healthy voter. A learner is promoted on the way.
    pub fn tend(&self, step: &Step) -> Result<Poll<()>> {
        let Standing::Pinned(roll, stage) = self.standing() else { bail!("this node is blank") };
        ensure!(stage != Stage::Outside, "this node's member was removed, so it joins again");
        if matches!(stage, Stage::Founder | Stage::Voter) && is_healthy(self.store) {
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
        let data = Data(self.store);
        let (folder, has_log) = (data.folder(), data.has_log()?);
        let is_alone = self.seat.node.config.cluster.etcd_seats().len() == 1;
        let blank = || Standing::blank(Nonce(random()));
        let standing = match Record::standing(self.store)? {
            None | Some(Standing::Blank(_)) if data.is_present()? => bail!(
                "{folder} holds data, but /var/lib/kimg/node.json does not account for it. The \
                 data is untouched: put that file back, or write the image to the disk again"
            ),
            None => blank(),
            // No client has written to it, and etcd may be unable to start from it.
            Some(Standing::Pinned(_, Stage::Founder)) if is_alone => {
                data.set_aside()?;
                blank()
            }
            Some(Standing::Pinned(..)) if is_alone && !has_log && self.store == Store::Main => {
                bail!(
                    "this node has held a cluster, but {folder} is empty. Put etcd's data back, run \
                 `kimg cluster restore --snapshot`, or write the image to the disk again to start afresh"
                )
            }
            Some(Standing::Pinned(roll, stage)) => {
                Standing::Pinned(roll, joining::after_restart(stage, has_log))
            }
            Some(candidate) => candidate,
        };
        if !standing.is_member() && standing.roll().is_some() {
            services::stop(self.store.component())?;
        }
        self.record(standing)
    }

    /// Takes one step, or says what is awaited.
    fn found(&self, own: &Candidate) -> Result<Option<String>> {
        use founding::Decision::{Record, Redraw, Wait};
        let mut seats = self.ask_seats();
        // A node that has lost its events is no sign that any are left. It is about to be blank too.
        for (_, peer) in seats.iter_mut().filter(|_| self.store == Store::Events) {
            peer.take_if(|it| matches!(it.standing, Standing::Pinned(_, Stage::Outside)));
        }
        let mut decision = founding::decide(own, &seats, self.seat.permit(self.store));
        // A silent control plane costs a second, so they are asked only when it comes to founding.
        if matches!(decision, Record(Standing::Blank(_)) | Wait(Awaited::Permit))
            && self.store == Store::Main
            && let Some(roll) = witness::testimony(self.seat)
        {
            decision = founding::adopt(own, &roll);
        }
        match decision {
            Record(standing) => self.record(standing)?,
            Redraw => {
                self.record(Standing::Blank(Candidate { nonce: Nonce(random()), ..own.clone() }))?;
            }
            Wait(Awaited::Permit) => bail!(Awaited::Permit),
            Wait(awaited) => return Ok(Some(awaited.to_string())),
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
        let (seats, own) = (self.ask_seats(), &self.seat.host);
        let voters = founding::seats_where(&seats, |peer| {
            let voter = Standing::Pinned(roll.clone(), Stage::Voter);
            peer.is_some_and(|peer| peer.seat != *own && peer.standing == voter)
        });
        let open = |voter| Gateway::open(self.seat, voter, self.store).ok();
        let (gateway, members) = voters.iter().find_map(open).unzip();

        let silent = members.iter().flatten().find(|member| member.is_learner && !member.answers);
        let same = silent_learner.filter(|(id, _)| silent.is_some_and(|member| member.id == *id));
        *silent_learner = same.or(silent.map(|member| (member.id, Instant::now())));
        let view = View {
            seat: own,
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
                Data(self.store).set_aside()?;
                gateway()?.add_learner(own).map(|seats| Some(Stage::Learner(seats)))
            }
        };
        match next {
            Ok(Some(stage)) => self.record(Standing::Pinned(roll, stage)).map(|()| None),
            Ok(None) => Ok(None),
            // etcd refuses every change that is early or unsafe.
            Err(refusal) => Ok(Some(format!("etcd to change its members ({refusal:#})"))),
        }
    }
}
