//! Runs the founding and joining rules against a model of etcd, on seeded schedules of faults.
//!
//! A node hears its peers one at a time and acts later, so all that it acts on may be out of date.

use kimg_firstboot::config::Host;
use kimg_firstboot::remote::Peer;
use kimg_firstboot::standing::{Candidate, Nonce, Roll, Stage, Standing};

use super::founding::{self, Decision, Permit, Seats};
use super::joining::{self, Member, MemberId, View};

const SCHEDULES: u64 = 10_000;

type Rule = fn(&Candidate, &Seats, Permit) -> Decision;

struct Machine {
    disk: Peer,
    /// The member whose data is on the disk.
    data: Option<MemberId>,
    is_up: bool,
    side: usize,
    /// What it has heard in this round.
    seats: Vec<(Host, Option<Peer>)>,
    members: Option<Option<Vec<Member>>>,
    rounds_waited: u32,
}

struct World {
    rule: Rule,
    dice: u64,
    machines: Vec<Machine>,
    /// The cluster that some disk is pinned to, with its members.
    cluster: Option<(Roll, Vec<Member>)>,
    permit: Permit,
    /// Everything that each seat has ever said, for answers that arrive out of order.
    said: Vec<Vec<Peer>>,
}

impl World {
    fn new(seed: u64, rule: Rule) -> Self {
        let (size, permit) = ([3, 5, 3, 1][seed as usize % 4], Permit::Holds);
        let (machines, said) = (Vec::new(), vec![Vec::new(); size]);
        let mut world = Self { rule, dice: seed, machines, cluster: None, permit, said };
        world.machines = (0..size).map(|index| world.blank_machine(index)).collect();
        world
    }

    /// SplitMix64.
    fn draw(&mut self) -> u64 {
        self.dice = self.dice.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.dice ^ self.dice >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    fn below(&mut self, limit: usize) -> usize {
        self.draw() as usize % limit
    }

    fn nonce(&mut self) -> Nonce {
        Nonce(u128::from(self.draw()).to_le_bytes())
    }

    fn blank_machine(&mut self, index: usize) -> Machine {
        let seat = Host::Address([192, 0, 2, index as u8].into());
        let name = format!("cp{index}").parse().unwrap();
        let disk = Peer { seat, name, standing: Standing::blank(self.nonce()) };
        let (data, seats, members, side, rounds_waited) = Default::default();
        Machine { disk, data, is_up: true, side, seats, members, rounds_waited }
    }

    fn reaches(&self, from: usize, to: usize) -> bool {
        self.machines[to].is_up && self.machines[to].side == self.machines[from].side
    }

    fn answers(&self, from: usize, member: &Member) -> bool {
        let runs = |it: &Machine| it.data == Some(member.id) && it.disk.standing.is_member();
        (0..self.machines.len()).any(|to| runs(&self.machines[to]) && self.reaches(from, to))
    }

    fn has_majority(&self, counts: impl Fn(&Member) -> bool) -> bool {
        let members = self.cluster.iter().flat_map(|(_, members)| members);
        let voters = members.filter(|member| !member.is_learner);
        2 * voters.clone().filter(|voter| counts(voter)).count() > voters.count()
    }

    fn members_seen_by(&self, from: usize) -> Option<Vec<Member>> {
        let (_, members) = self.cluster.as_ref()?;
        let probed = |it: &Member| Member { answers: self.answers(from, it), ..it.clone() };
        let has_quorum = self.has_majority(|member| self.answers(from, member));
        has_quorum.then(|| members.iter().map(probed).collect())
    }

    fn fault(&mut self) {
        let index = self.below(self.machines.len());
        match self.below(16) {
            0..3 => self.machines[index] = self.blank_machine(index),
            3..7 => self.machines[index].side = self.below(2),
            7..10 => self.machines[index].is_up = false,
            10 => self.permit = [Permit::Unknown, Permit::Holds, Permit::Ended][self.below(3)],
            11 if matches!(
                self.machines[index].disk.standing,
                Standing::Pinned(_, Stage::Voter)
            ) =>
            {
                self.machines[index].data = None;
                self.restart(index);
            }
            _ => self.restart(index),
        }
        // With every trace of a cluster wiped, only the permit stands in the way of another.
        if self.machines.iter().all(|machine| machine.disk.standing.roll().is_none()) {
            self.cluster = None;
        }
    }

    fn restart(&mut self, index: usize) {
        let machine = &mut self.machines[index];
        (machine.is_up, machine.members, machine.rounds_waited) = (true, None, 0);
        machine.seats.clear();
        if let Standing::Pinned(_, stage) = &mut machine.disk.standing {
            *stage = joining::after_restart(stage.clone(), machine.data.is_some());
        }
    }

    /// One machine hears one more answer or, having heard them all, acts.
    fn step(&mut self, index: usize, may_reorder: bool) -> Result<(), &'static str> {
        let next = self.machines[index].seats.len();
        if !self.machines[index].is_up {
            return Ok(());
        }
        if next < self.machines.len() {
            let mut peer = self.machines[next].disk.clone();
            if may_reorder && next != index && !self.said[next].is_empty() && self.below(8) == 0 {
                let earlier = self.below(self.said[next].len());
                peer = self.said[next][earlier].clone();
            }
            let heard = (peer.seat.clone(), self.reaches(index, next).then_some(peer));
            self.machines[index].seats.push(heard);
        } else if let Some(members) = self.machines[index].members.take() {
            let seats = std::mem::take(&mut self.machines[index].seats);
            match self.machines[index].disk.standing.clone() {
                Standing::Blank(own) => self.found(index, &own, &seats)?,
                Standing::Pinned(roll, stage) => self.join(index, roll, stage, &seats, members)?,
            }
        } else {
            self.machines[index].members = Some(self.members_seen_by(index));
        }
        Ok(())
    }

    fn found(&mut self, index: usize, own: &Candidate, seats: &Seats) -> Result<(), &'static str> {
        let standing = match (self.rule)(own, seats, self.permit) {
            Decision::Record(standing) => standing,
            Decision::Redraw => Standing::Blank(Candidate { nonce: self.nonce(), ..own.clone() }),
            Decision::Wait(_) => return Ok(()),
        };
        if let Standing::Pinned(roll, stage) = &standing {
            let id = |nonce: Nonce| MemberId(u128::from_le_bytes(nonce.0) as u64);
            let members = roll.founders.iter().map(|founder| {
                let (id, seat) = (id(founder.nonce), founder.seat.clone());
                Member { id, seat, is_learner: false, answers: false }
            });
            if self.cluster.get_or_insert_with(|| (roll.clone(), members.collect())).0 != *roll {
                return Err("two clusters");
            }
            self.machines[index].data = (*stage == Stage::Founder).then(|| id(own.nonce));
        } else {
            self.said[index].push(self.machines[index].disk.clone());
        }
        self.machines[index].disk.standing = standing;
        Ok(())
    }

    fn join(
        &mut self,
        index: usize,
        roll: Roll,
        stage: Stage,
        seats: &Seats,
        members: Option<Vec<Member>>,
    ) -> Result<(), &'static str> {
        let (new_id, now) = (MemberId(self.draw()), self.members_seen_by(index));
        let machine = &mut self.machines[index];
        let (seat, data) = (machine.disk.seat.clone(), machine.data);
        let is_serving = now.iter().flatten().any(|it| Some(it.id) == data && !it.is_learner);
        if is_serving && matches!(stage, Stage::Founder | Stage::Voter) {
            machine.disk.standing = Standing::Pinned(roll, Stage::Voter);
            return Ok(());
        }
        machine.rounds_waited += 1;
        let learner_is_overdue = machine.rounds_waited > 3;
        let view = View { seat: &seat, seats, members: members.as_deref(), learner_is_overdue };
        let decision = joining::decide(&roll, &stage, &view);
        let answers = |id| now.iter().flatten().any(|it| it.id == id && it.answers);
        let stays_up = |gone| {
            let left = now.iter().flatten().filter(|it| !it.is_learner && it.id != gone);
            2 * left.clone().filter(|it| it.answers).count() > left.count()
        };
        let loses_reply = self.draw().is_multiple_of(8);
        let (machine, members) = (&mut self.machines[index], &mut self.cluster.as_mut().unwrap().1);
        match decision {
            joining::Decision::Record(stage) => {
                machine.disk.standing = Standing::Pinned(roll, stage)
            }
            // The guards are etcd's own.
            joining::Decision::Remove(id) if stays_up(id) => members.retain(|it| it.id != id),
            joining::Decision::Promote(id) if answers(id) => {
                members.iter_mut().filter(|it| it.id == id).for_each(|it| it.is_learner = false);
            }
            joining::Decision::Enrol if members.iter().any(|it| Some(it.id) == data) => {
                return Err("a member's data is discarded");
            }
            joining::Decision::Enrol
                if now.is_some() && !members.iter().any(|it| it.is_learner) =>
            {
                members.push(Member { id: new_id, seat, is_learner: true, answers: false });
                if !loses_reply {
                    (machine.data, machine.rounds_waited) = (Some(new_id), 0);
                    machine.disk.standing = Standing::Pinned(roll, Stage::Learner(Vec::new()));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn is_whole(&self) -> bool {
        let members = self.members_seen_by(0).unwrap_or_default();
        let is_voter = |it: &Machine| matches!(it.disk.standing, Standing::Pinned(_, Stage::Voter));
        self.machines.iter().all(is_voter)
            && members.iter().filter(|it| it.answers && !it.is_learner).count()
                == self.machines.len()
    }

    /// Whether wipes have left too few voters, founders who have yet to start included.
    fn has_lost_quorum(&self) -> bool {
        let survives = |member: &Member| {
            self.machines.iter().any(|machine| match &machine.disk.standing {
                Standing::Blank(own) => u128::from_le_bytes(own.nonce.0) == member.id.0.into(),
                Standing::Pinned(..) => machine.data == Some(member.id),
            })
        };
        self.cluster.is_some() && !self.has_majority(survives)
    }
}

/// Says whether the schedule ended in a whole cluster, rather than in one that lost its quorum.
fn simulate(seed: u64, rule: Rule) -> Result<bool, &'static str> {
    let mut world = World::new(seed, rule);
    let (size, calm) = (world.machines.len(), 2 + world.below(30));
    for _ in 0..world.below(40 * size) {
        if world.below(calm) == 0 {
            world.fault();
        }
        let index = world.below(size);
        (0..=world.below(2 * size)).try_for_each(|_| world.step(index, true))?;
    }

    world.permit = Permit::Holds;
    for index in 0..size {
        world.machines[index].side = 0;
        world.restart(index);
    }
    for turn in 0..2000 * size {
        if world.is_whole() {
            return Ok(true);
        }
        if turn > 20 * size && world.has_lost_quorum() {
            return Ok(false);
        }
        let index = world.below(size);
        world.step(index, false)?;
    }
    Err("no progress")
}

#[test]
fn there_are_never_two_clusters_and_one_forms_once_faults_stop() {
    let run = |seed| simulate(seed, founding::decide).unwrap_or_else(|e| panic!("{seed}: {e}"));
    let whole = (0..SCHEDULES).filter(|&seed| run(seed)).count() as u64;
    println!("{whole} of {SCHEDULES} schedules end whole; the others lost a majority's disks");
    assert!(whole > SCHEDULES * 3 / 4 && whole < SCHEDULES, "{whole}");
}

#[test]
fn each_broken_rule_is_caught() {
    let ignores_the_silent: Rule = |own, seats, permit| {
        let heard: Vec<_> = seats.iter().filter(|(_, peer)| peer.is_some()).cloned().collect();
        founding::decide(own, if heard.len() > seats.len() / 2 { &heard } else { seats }, permit)
    };
    let skips_the_promises: Rule = |own, seats, permit| match founding::decide(own, seats, permit) {
        Decision::Record(Standing::Blank(Candidate { promise: Some(roll), .. })) => {
            Decision::Record(Standing::Pinned(roll, Stage::Founder))
        }
        decision => decision,
    };
    for rule in [ignores_the_silent, skips_the_promises] {
        assert!((0..SCHEDULES).any(|seed| simulate(seed, rule) == Err("two clusters")));
    }
}

#[test]
fn a_live_namesake_is_left_alone_and_a_dead_learner_is_not() {
    let [here, there] = [1, 2].map(|last| Host::Address([192, 0, 2, last].into()));
    let removes = |seat: &Host, is_learner, answers, learner_is_overdue| {
        let members = [Member { id: MemberId(7), seat: seat.clone(), is_learner, answers }];
        let view = View { seat: &here, seats: &[], members: Some(&members), learner_is_overdue };
        joining::decide(&Roll::first(Vec::new()), &Stage::Outside, &view)
            == joining::Decision::Remove(MemberId(7))
    };
    assert!(removes(&here, false, false, false) && !removes(&here, false, true, true));
    assert!(removes(&there, true, false, true) && !removes(&there, true, false, false));
    assert!(!removes(&there, true, true, true) && !removes(&there, false, false, true));
}
