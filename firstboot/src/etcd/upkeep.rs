//! How a member is doing, and giving back the space that compaction has freed.

use std::time::Duration;

use anyhow::{Result, ensure};
use kimg_firstboot::config::Store;
use kimg_firstboot::remote::{Etcd, Request, Status};

use super::gateway::Gateway;
use super::is_healthy;
use super::seat::Seat;

const LOOK_EVERY: Duration = Duration::from_secs(600);
const WORTH_FREEING: u64 = 100 << 20;

pub fn report(seat: &Seat) -> Option<Etcd> {
    let stores = seat.node.config.stores();
    let own = || Gateway::of_own(seat, Store::Main)?.within(Duration::from_secs(2)).report();
    (!stores.is_empty()).then(|| match own() {
        Ok(etcd) => Etcd { is_healthy: stores.iter().all(|&store| is_healthy(store)), ..etcd },
        Err(_) => Etcd::default(),
    })
}

/// The member serves nothing meanwhile.
pub fn defragment(seat: &Seat, is_worth_it: impl Fn(&Etcd) -> bool) -> Result<()> {
    for &store in seat.node.config.stores() {
        let gateway = Gateway::of_own(seat, store)?;
        if is_worth_it(&gateway.status()?) {
            gateway.within(LOOK_EVERY).defragment()?;
        }
    }
    Ok(())
}

/// Under the operators' lock, so that no other member is defragmented or rebooted meanwhile.
pub fn defragment_when_due(seat: &Seat) -> Result<()> {
    std::thread::sleep(LOOK_EVERY);
    let is_worth_it =
        |it: &Etcd| it.bytes.saturating_sub(it.bytes_in_use) > WORTH_FREEING.max(it.bytes / 2);
    let status = |&store| Gateway::of_own(seat, store)?.status();
    if !seat.node.config.stores().iter().flat_map(status).any(|it| is_worth_it(&it)) {
        return Ok(());
    }
    let (seats, holder) = (seat.node.config.cluster.etcd_seats(), seat.node.name);
    let lock = |host, seconds| {
        let holder = format!("{holder}, which defragments etcd");
        seat.call::<Option<String>>(host, &Request::Lock { holder, seconds })
    };
    let is_ready = |host| {
        lock(host, LOOK_EVERY.as_secs() as u32).is_ok_and(|other| other.is_none())
            && seat
                .call::<Status>(host, &Request::Status)
                .is_ok_and(|it| it.etcd.is_some_and(|it| it.is_healthy))
    };
    let work = || {
        ensure!(seats.iter().all(is_ready), "another member is busy or unwell");
        defragment(seat, is_worth_it)
    };
    let outcome = work();
    seats.iter().for_each(|host| drop(lock(host, 0)));
    outcome
}
