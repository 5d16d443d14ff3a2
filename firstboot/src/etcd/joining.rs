//! How a node that is pinned to a cluster becomes one of its voters, and stays one.

use kimg_firstboot::config::Host;
use kimg_firstboot::standing::{Roll, Stage};

use super::awaited::Awaited;
use super::founding::{Seats, seats_where};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemberId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub id: MemberId,
    pub seat: Host,
    pub is_learner: bool,
    pub answers: bool,
}

pub struct View<'a> {
    pub seat: &'a Host,
    pub seats: &'a Seats,
    /// As a quorum has them, if one could be asked.
    pub members: Option<&'a [Member]>,
    /// Whether another node's learner has been silent for longer than a start takes.
    pub learner_is_overdue: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    Record(Stage),
    Remove(MemberId),
    /// Set any data aside, add a learner at this seat, and record that.
    Enrol,
    Promote(MemberId),
    Wait(Awaited),
}

/// A member that lost its data must not come back as itself: it has forgotten how it voted.
pub fn after_restart(stage: Stage, has_data: bool) -> Stage {
    match stage {
        Stage::Learner(_) | Stage::Voter if !has_data => Stage::Outside,
        stage => stage,
    }
}

/// For a node whose own etcd is not serving as a voter.
pub fn decide(roll: &Roll, stage: &Stage, view: &View) -> Decision {
    let Some(members) = view.members else { return Decision::Wait(quorum(roll, view.seats)) };
    let here = members.iter().find(|member| member.seat == *view.seat);
    match (stage, here) {
        (Stage::Outside, Some(namesake)) if namesake.answers => Decision::Wait(Awaited::Namesake),
        (Stage::Outside, Some(predecessor)) => Decision::Remove(predecessor.id),
        (Stage::Outside, None) => match members.iter().find(|member| member.is_learner) {
            Some(other) if !other.answers && view.learner_is_overdue => Decision::Remove(other.id),
            Some(other) => Decision::Wait(Awaited::Learner(other.seat.clone())),
            None => Decision::Enrol,
        },
        (_, None) => Decision::Record(Stage::Outside),
        (Stage::Learner(_), Some(own)) if own.is_learner => Decision::Promote(own.id),
        (Stage::Learner(_), Some(_)) => Decision::Record(Stage::Voter),
        (Stage::Founder | Stage::Voter, Some(_)) => Decision::Wait(Awaited::OwnMember),
    }
}

fn quorum(roll: &Roll, seats: &Seats) -> Awaited {
    let emptied = seats_where(seats, |peer| {
        peer.is_some_and(|peer| match peer.standing.roll() {
            Some(theirs) => theirs != roll || !peer.standing.is_member(),
            None => false,
        })
    });
    if emptied.len() > seats.len() / 2 {
        Awaited::Recovery(emptied)
    } else {
        Awaited::Quorum(seats_where(seats, |peer| peer.is_none()))
    }
}
