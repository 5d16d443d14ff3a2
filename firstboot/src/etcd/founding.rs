//! What a blank node does: found a cluster with the others, or find that there is one.
//!
//! A blank disk does not mean that no cluster exists: the node may have been wiped, and an empty
//! cluster in the old one's place would look healthy to all that trusted it. So a roll is committed
//! only once *every* founder has promised it. A node that is pinned promises nothing, and so one
//! surviving disk, heard or silent, is enough to prevent a second founding.

use std::cmp::Reverse;

use kimg_firstboot::config::Host;
use kimg_firstboot::remote::Peer;
use kimg_firstboot::standing::{Candidate, Founder, Roll, Stage, Standing};

use super::awaited::Awaited;

/// Each machine that runs etcd, this one too, with what its agent said if it answered.
pub type Seats = [(Host, Option<Peer>)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permit {
    /// The clock is so far behind that any permit would look current.
    Unknown,
    Holds,
    Ended,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    Record(Standing),
    /// A peer will never accept this node's nonce again, so it needs another.
    Redraw,
    Wait(Awaited),
}

pub fn decide(own: &Candidate, seats: &Seats, permit: Permit) -> Decision {
    let peers = || seats.iter().filter_map(|(_, peer)| peer.as_ref());
    let has_twin = |a: &&Peer| peers().any(|b| a.name == b.name && a.seat != b.seat);
    if let Some(twin) = peers().find(has_twin) {
        return Decision::Wait(Awaited::DistinctNames(twin.name.clone()));
    }
    if let Some(roll) =
        peers().filter_map(|peer| peer.standing.roll()).min_by_key(|it| Reverse(it.generation))
    {
        return adopt(own, roll);
    }
    if permit == Permit::Unknown {
        return Decision::Wait(Awaited::Clock);
    }
    let silent = seats_where(seats, |peer| peer.is_none());
    if !silent.is_empty() {
        return Decision::Wait(Awaited::Founders(silent));
    }
    if peers().filter_map(candidate).any(|peer| peer.superseded.contains(&own.nonce)) {
        return Decision::Redraw;
    }
    let founder = |peer: &Peer| {
        let (seat, name) = (peer.seat.clone(), peer.name.clone());
        Some(Founder { seat, name, nonce: candidate(peer)?.nonce })
    };
    let roll = Roll::first(peers().filter_map(founder).collect());
    if own.promise.as_ref() == Some(&roll) {
        commit(roll, seats)
    } else if permit == Permit::Ended {
        Decision::Wait(Awaited::Permit)
    } else {
        promise(own, roll)
    }
}

/// On hearing of a roll that has been committed.
pub fn adopt(own: &Candidate, roll: &Roll) -> Decision {
    let is_founder = roll.nonces().any(|nonce| nonce == own.nonce);
    let stage = if is_founder { Stage::Founder } else { Stage::Outside };
    Decision::Record(Standing::Pinned(roll.clone(), stage))
}

fn promise(own: &Candidate, roll: Roll) -> Decision {
    // Going back on a promise could complete a roll that another node takes for abandoned.
    let revived = roll.founders.iter().filter(|founder| own.superseded.contains(&founder.nonce));
    let revived: Vec<_> = revived.map(|founder| founder.seat.clone()).collect();
    if !revived.is_empty() {
        return Decision::Wait(Awaited::Promises(revived));
    }
    let earlier = own.promise.iter().flat_map(Roll::nonces);
    let dropped = earlier.filter(|old| roll.nonces().all(|new| new != *old));
    let superseded = own.superseded.iter().copied().chain(dropped).collect();
    Decision::Record(Standing::Blank(Candidate { promise: Some(roll), superseded, ..*own }))
}

fn commit(roll: Roll, seats: &Seats) -> Decision {
    let lagging = seats_where(seats, |peer| {
        peer.and_then(|it| candidate(it)?.promise.as_ref()) != Some(&roll)
    });
    if lagging.is_empty() {
        Decision::Record(Standing::Pinned(roll, Stage::Founder))
    } else {
        Decision::Wait(Awaited::Promises(lagging))
    }
}

fn candidate(peer: &Peer) -> Option<&Candidate> {
    match &peer.standing {
        Standing::Blank(candidate) => Some(candidate),
        Standing::Pinned(..) => None,
    }
}

pub fn seats_where(seats: &Seats, test: impl Fn(Option<&Peer>) -> bool) -> Vec<Host> {
    seats.iter().filter(|(_, peer)| test(peer.as_ref())).map(|(seat, _)| seat.clone()).collect()
}
