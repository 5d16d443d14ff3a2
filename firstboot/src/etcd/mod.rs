//! This node's etcd members.

mod awaited;
mod data;
mod founding;
pub mod gateway;
mod joining;
pub mod membership;
pub mod seat;
#[cfg(test)]
mod simulation;
pub mod snapshot;
pub mod succession;
pub mod upkeep;
pub mod witness;

use std::fmt::Display;

use kimg_firstboot::config::{Settings, Store};
use kimg_firstboot::pki::Subject;
use kimg_firstboot::standing::{Roll, Stage};

use self::data::Data;
use self::membership::Membership;
use crate::api;
use crate::node::Ca;
use crate::plan::{Content, Plan};

const LOOPBACK: &str = "127.0.0.1";

/// A store's listeners. Those for events have Kubespray's ports.
#[derive(Clone, Copy)]
struct Urls(Store);

impl Urls {
    fn port(self, main: u16, events: u16) -> u16 {
        if self.0 == Store::Main { main } else { events }
    }

    fn client(self, host: impl Display) -> String {
        format!("https://{host}:{}", self.port(2379, 2383))
    }

    fn peer(self, host: impl Display) -> String {
        format!("https://{host}:{}", self.port(2380, 2382))
    }

    fn metrics(self) -> String {
        format!("http://{LOOPBACK}:{}", self.port(2381, 2384))
    }
}

/// Where an API server finds a store: on its own node, or else on every etcd node.
pub fn servers(cluster: &Settings, store: Store) -> Vec<String> {
    if cluster.etcd.is_empty() {
        return vec![Urls(store).client(LOOPBACK)];
    }
    cluster.etcd.iter().map(|host| Urls(store).client(host)).collect()
}

/// The member that etcd is to start as. Once it has data, it goes by that.
pub fn plan(&Membership { seat, store }: &Membership, roll: &Roll, stage: &Stage) -> Plan {
    let (mut plan, node, urls) = (Plan::default(), seat.node, Urls(store));
    let founders = || roll.founders.iter().map(|founder| &founder.seat).collect();
    let (state, members): (_, Vec<_>) = match stage {
        Stage::Founder => ("new", founders()),
        Stage::Learner(members) => ("existing", members.iter().collect()),
        Stage::Outside | Stage::Voter => ("existing", founders()),
    };
    let members: Vec<_> = members.iter().map(|it| format!("{it}={}", urls.peer(it))).collect();
    let hosts = [node.own_hosts(), vec![seat.host.to_string()]].concat();
    // etcd's gateway dials its own server with the serving certificate.
    let subject = Subject { client: true, ..Subject::server(node.name.as_str(), hosts) };
    let server = plan.certificate("etcd/server", Ca::Etcd, subject.clone());
    let peer = plan.certificate("etcd/peer", Ca::Etcd, subject);
    let ca = Content::Public(seat.secrets.etcd_ca.certificate.pem().into());
    let ca = plan.file(Ca::Etcd.files().certificate, ca);
    let (address, client_url) = (node.link.address, urls.client(node.link.address));
    let command = plan
        .command(store.component())
        .flag("name", &seat.host)
        .flag("data-dir", Data(store).folder())
        .flag("listen-client-urls", format!("{},{client_url}", urls.client(LOOPBACK)))
        .flag("advertise-client-urls", client_url)
        .flag("listen-peer-urls", urls.peer(address))
        // A member is known by its seat, so that one under a DNS name may change its address.
        .flag("initial-advertise-peer-urls", urls.peer(&seat.host))
        .flag("initial-cluster", members.join(","))
        .flag("initial-cluster-state", state)
        .flag("initial-cluster-token", roll.id())
        .flag("listen-metrics-urls", urls.metrics())
        .flag("cert-file", server.certificate)
        .flag("key-file", server.key)
        .flag("client-cert-auth", true)
        .flag("trusted-ca-file", &ca)
        .flag("peer-cert-file", peer.certificate)
        .flag("peer-key-file", peer.key)
        .flag("peer-client-cert-auth", true)
        .flag("peer-trusted-ca-file", &ca)
        .flag("snapshot-count", 10_000)
        .flag("experimental-initial-corrupt-check", true)
        .flag("experimental-watch-progress-notify-interval", "5s");
    if node.config.cluster.etcd_seats().len() == 1 {
        // A lone member still sits out an election timeout, though nobody could answer.
        command.flag("heartbeat-interval", 20).flag("election-timeout", 100);
    }
    plan
}

/// Whether this node's member has a leader, and can read through a quorum.
pub fn is_healthy(store: Store) -> bool {
    api::answers_well(&(Urls(store).metrics() + "/health"))
}
