//! A control plane whose etcd is on other machines still pins itself to that cluster. It refuses
//! any other, and while it lives, wiped etcd nodes found none.

use std::time::Duration;

use anyhow::{Result, bail};
use kimg_firstboot::config::{Component, Store};
use kimg_firstboot::standing::{Roll, Stage, Standing};

use super::awaited::Awaited;
use super::seat::Seat;
use crate::record::Record;
use crate::services;
use crate::step::{Poll, Step};

/// Waits for a voter in each of the cluster's stores.
pub fn await_etcd(seat: &Seat, step: &Step) -> Result<Roll> {
    if let Some(standing) = Record::standing(Store::Main)? {
        seat.record(Store::Main, standing)?;
    }
    let roll = step.wait(|| {
        let found = find_voter(seat, Store::Main);
        if meets_usurper(seat) {
            services::stop(Component::KubeApiserver)?;
            bail!(
                "the etcd nodes hold another cluster than the one that this node has served. Put \
                 their disks back, or write the image to this node's disk again to go with the new one"
            );
        }
        Ok(found)
    })?;
    seat.record(Store::Main, Standing::Pinned(roll.clone(), Stage::Outside))?;
    if seat.node.config.cluster.events_etcd {
        step.wait(|| Ok(find_voter(seat, Store::Events)))?;
    }
    Ok(roll)
}

/// Returns once the etcd nodes have founded anew, as they may while no control plane answers.
pub fn await_usurper(seat: &Seat) {
    while !meets_usurper(seat) {
        std::thread::sleep(Duration::from_secs(2));
    }
}

fn meets_usurper(seat: &Seat) -> bool {
    let Some(own) = seat.standing(Store::Main) else { return false };
    let answers = seat.ask_each(&seat.node.config.cluster.etcd, Store::Main);
    let mut rolls = answers.iter().filter_map(|(_, peer)| peer.as_ref()?.standing.roll());
    // One of another generation is for a restore to settle.
    rolls.any(|roll| own.roll().is_some_and(|own| own != roll && own.generation == roll.generation))
}

fn find_voter(seat: &Seat, store: Store) -> Poll<Roll> {
    let hosts = &seat.node.config.cluster.etcd;
    let own = seat.standing(store);
    let generation = own.as_ref().and_then(Standing::roll).map(|roll| roll.generation);
    let mut peers = seat.ask_each(hosts, store).into_iter().filter_map(|(_, peer)| peer);
    let roll = peers.find_map(|peer| match peer.standing {
        Standing::Pinned(roll, Stage::Voter)
            if generation.is_none_or(|it| it == roll.generation) =>
        {
            Some(roll)
        }
        _ => None,
    });
    roll.map_or_else(|| Poll::Pending(Awaited::Voter(hosts.clone()).to_string()), Poll::Ready)
}

/// For a blank etcd node: the cluster that some control plane has served.
pub fn testimony(seat: &Seat) -> Option<Roll> {
    let cluster = &seat.node.config.cluster;
    let witnesses = if cluster.etcd.is_empty() { &[][..] } else { &cluster.control_plane };
    let mut answers = seat.ask_each(witnesses, Store::Main).into_iter();
    answers.find_map(|(_, peer)| peer?.standing.roll().cloned())
}
