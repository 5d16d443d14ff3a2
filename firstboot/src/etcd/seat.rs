//! This node among those that run etcd or rely on it: what it tells them, and what they tell it.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::{EtcdSecrets, Host, Store};
use kimg_firstboot::remote::{self, Client, Peer, Request};
use kimg_firstboot::standing::{Nonce, Standing};
use serde::de::DeserializeOwned;
use time::OffsetDateTime;

use super::founding::Permit;
use crate::host;
use crate::node::Node;
use crate::record::Record;

pub struct Seat<'a> {
    pub node: &'a Node<'a>,
    /// Its entry in `etcd` or `control_plane`.
    pub host: Host,
    pub secrets: EtcdSecrets,
    found_until: OffsetDateTime,
    permitted_by_operator: AtomicBool,
    peers: Client,
    /// What is on disk. Until that is known to be sound, peers get no answer.
    standings: Mutex<BTreeMap<Store, Standing>>,
}

impl<'a> Seat<'a> {
    pub fn new(
        node: &'a Node,
        host: Host,
        (found_until, secrets): (OffsetDateTime, EtcdSecrets),
    ) -> Result<Self> {
        let peers = Client::of_peers(&secrets.agent_ca)?;
        let (permitted_by_operator, standings) = Default::default();
        Ok(Self { node, host, secrets, found_until, permitted_by_operator, peers, standings })
    }

    pub fn standing(&self, store: Store) -> Option<Standing> {
        self.standings.lock().unwrap().get(&store).cloned()
    }

    pub fn as_peer(&self, store: Store) -> Option<Peer> {
        let standing = self.standing(store)?;
        Some(Peer { seat: self.host.clone(), name: self.node.name.clone(), standing })
    }

    /// Makes it durable, and only then lets peers see it.
    pub fn record(&self, store: Store, standing: Standing) -> Result<()> {
        Record::stand(self.node, store, &standing)?;
        self.standings.lock().unwrap().insert(store, standing);
        Ok(())
    }

    pub fn grant_permit(&self, nonce: Nonce) -> Result<()> {
        let standing = self.standing(Store::Main);
        let is_meant = matches!(standing, Some(Standing::Blank(own)) if own.nonce == nonce);
        ensure!(is_meant, "this is no longer the blank node that was asked");
        self.permitted_by_operator.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub fn permit(&self, store: Store) -> Permit {
        match OffsetDateTime::now_utc() {
            // It is founded only beside a main cluster that is up, and nothing trusts an event.
            _ if store == Store::Events => Permit::Holds,
            now if now < self.secrets.created.earliest() => Permit::Unknown,
            now if now < self.found_until => Permit::Holds,
            _ if self.permitted_by_operator.load(Ordering::Relaxed) => Permit::Holds,
            _ => Permit::Ended,
        }
    }

    pub fn ask_each(&self, hosts: &[Host], store: Store) -> Vec<(Host, Option<Peer>)> {
        hosts.iter().cloned().zip(in_parallel(hosts, |host| self.ask(host, store))).collect()
    }

    fn ask(&self, host: &Host, store: Store) -> Option<Peer> {
        if *host == self.host {
            return self.as_peer(store);
        }
        // Two names may lead to one machine, which must not count twice.
        self.call::<Option<Peer>>(host, &Request::Peer(store))
            .ok()?
            .filter(|peer| peer.seat == *host)
    }

    pub fn call<T: DeserializeOwned>(&self, host: &Host, request: &Request) -> Result<T> {
        call(&self.peers, host, request)
    }
}

pub fn call<T: DeserializeOwned>(client: &Client, host: &Host, request: &Request) -> Result<T> {
    let address = (*host::resolve(host).first().context("no such name")?, remote::PORT).into();
    client.ask(TcpStream::connect_timeout(&address, Duration::from_secs(1))?, request)
}

pub fn in_parallel<T: Send>(hosts: &[Host], ask: impl Fn(&Host) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let asking: Vec<_> = hosts.iter().map(|host| scope.spawn(|| ask(host))).collect();
        asking.into_iter().map(|thread| thread.join().expect("a panic aborts")).collect()
    })
}
