//! A restore. One node starts the cluster anew under a roll of a higher generation, and each other
//! that meets this roll sets its own data aside and joins.
//!
//! Either writes down its intent and starts its agent over, which carries that out before all else.

use std::io::Read;

use anyhow::{Result, ensure};
use kimg_firstboot::config::Component::*;
use kimg_firstboot::config::Store;
use kimg_firstboot::pki::random;
use kimg_firstboot::standing::{Founder, Nonce, Roll, Stage, Standing};
use serde::{Deserialize, Serialize};

use super::data::Data;
use super::gateway::Gateway;
use super::seat::Seat;
use super::snapshot;
use crate::node::Node;
use crate::record::Record;
use crate::services;
use crate::system::{self, PRIVATE};

const INTENT: &str = "/var/lib/kimg/succession.v1.json";
const RECEIVED: &str = "/var/lib/etcd/received.db";
const RESTORED: &str = "/var/lib/etcd/restored";

/// More than a cluster writes in a second.
const REVISIONS_A_SECOND: u64 = 100_000;

#[derive(Serialize, Deserialize)]
struct Intent {
    roll: Roll,
    is_source: bool,
}

/// Changes nothing that is in use. Without a snapshot, the node must have no quorum: its own
/// database is then at rest.
pub fn prepare(seat: &Seat, generation: u64, snapshot: Option<&mut dyn Read>) -> Result<()> {
    ensure!(!seat.node.config.stores().is_empty(), "this node runs no etcd");
    let (name, nonce) = (seat.node.name.clone(), Nonce(random()));
    let roll =
        Roll { founders: vec![Founder { seat: seat.host.clone(), name, nonce }], generation };
    if let Some(snapshot) = snapshot {
        std::io::copy(snapshot, &mut fs_err::File::create(RECEIVED)?)?;
        snapshot::verify(RECEIVED)?;
    } else {
        // A store that is full is not healthy, and yet has its quorum.
        ensure!(Gateway::open(seat, &seat.host, Store::Main).is_err(), "its etcd has a quorum");
        // etcd holds a lock on the file itself.
        fs_err::copy(format!("{}/member/snap/db", Data(Store::Main).folder()), RECEIVED)?;
    }
    system::remove_folder(RESTORED)?;
    let age = seat.secrets.created.seconds_until(generation);
    snapshot::restore(RECEIVED, RESTORED, &seat.host, &roll, age * REVISIONS_A_SECOND)?;
    system::remove(RECEIVED)?;
    intend(&Intent { roll, is_source: true })
}

fn intend(intent: &Intent) -> Result<()> {
    system::write_durably(INTENT, serde_json::to_vec(intent)?, PRIVATE)
}

/// Returns only if no node that answers has been restored since this one's data was current.
pub fn give_way(seat: &Seat, own: &Roll) -> Result<()> {
    let cluster = &seat.node.config.cluster;
    let answers = seat.ask_each(&[&cluster.control_plane[..], &cluster.etcd].concat(), Store::Main);
    let rolls = answers.iter().filter_map(|(_, peer)| peer.as_ref()?.standing.roll());
    let newer = rolls.filter(|roll| roll.generation > own.generation);
    let Some(roll) = newer.max_by_key(|roll| roll.generation) else { return Ok(()) };
    // This node's own restore comes first.
    if system::read_if_present(INTENT)?.is_none() {
        eprintln!("the cluster was restored, so this node's data is set aside");
        intend(&Intent { roll: roll.clone(), is_source: false })?;
    }
    system::restart_agent().map(|never| never)
}

pub fn carry_out(node: &Node) -> Result<()> {
    let Some(Intent { roll, is_source }) = system::load(INTENT)? else { return Ok(()) };
    // An API server would go on serving what it has cached.
    services::kill(&[KubeControllerManager, KubeScheduler, KubeApiserver, Etcd, EtcdEvents])?;
    let stand = |store, stage| Record::stand(node, store, &Standing::Pinned(roll.clone(), stage));
    if node.config.stores().is_empty() {
        stand(Store::Main, Stage::Outside)?;
    }
    for &store in node.config.stores() {
        let (data, aside) = (Data(store), format!("member.before-{}", roll.generation));
        match (is_source, store) {
            (true, Store::Main) => {
                data.replace(RESTORED, &aside).and_then(|()| stand(store, Stage::Voter))
            }
            (true, Store::Events) => {
                data.move_to(&aside).and_then(|()| stand(store, Stage::Founder))
            }
            (false, _) => data.move_to(&aside).and_then(|()| stand(store, Stage::Outside)),
        }?;
    }
    system::remove(INTENT)?;
    system::sync_folder("/var/lib/kimg")
}
