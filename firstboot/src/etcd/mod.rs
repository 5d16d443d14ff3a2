//! This node's etcd member.

mod awaited;
mod data;
mod founding;
mod gateway;
mod joining;
pub mod membership;
#[cfg(test)]
mod simulation;

use std::time::Duration;

use kimg_firstboot::config::{Component, Host};
use kimg_firstboot::pki::Subject;
use kimg_firstboot::standing::{Roll, Stage};

use crate::plan::{Ca, Node, Plan};

const CLIENT_PORT: u16 = 2379;
const PEER_PORT: u16 = 2380;
pub const CLIENT_URL: &str = "https://127.0.0.1:2379";
const METRICS_URL: &str = "http://127.0.0.1:2381";

/// The member that etcd is to start as. Once it has data, it goes by that.
pub struct Launch<'a> {
    pub seat: &'a Host,
    pub roll: &'a Roll,
    pub stage: &'a Stage,
}

/// A member is known by its seat, so that one under a DNS name may change its address.
fn peer_url(seat: &Host) -> String {
    format!("https://{seat}:{PEER_PORT}")
}

pub fn plan(plan: &mut Plan, node: &Node, Launch { seat, roll, stage }: &Launch) {
    let Node { name, address, .. } = node;
    let founders = || roll.0.iter().map(|founder| &founder.seat).collect();
    let (state, members): (_, Vec<_>) = match stage {
        Stage::Founder => ("new", founders()),
        Stage::Learner(members) => ("existing", members.iter().collect()),
        Stage::Outside | Stage::Voter => ("existing", founders()),
    };
    let members: Vec<_> = members.iter().map(|it| format!("{it}={}", peer_url(it))).collect();
    let hosts = [node.own_hosts(), vec![seat.to_string()]].concat();
    // etcd's gateway dials its own server with the serving certificate.
    let subject = Subject { client: true, ..Subject::server(name.as_str(), hosts) };
    let server = plan.certificate("etcd/server", Ca::Etcd, subject.clone());
    let peer = plan.certificate("etcd/peer", Ca::Etcd, subject);
    let ca = Ca::Etcd.files().certificate;
    let client_url = format!("https://{address}:{CLIENT_PORT}");
    plan.command(Component::Etcd)
        .flag("name", seat)
        .flag("data-dir", data::FOLDER)
        .flag("listen-client-urls", format!("{CLIENT_URL},{client_url}"))
        .flag("advertise-client-urls", client_url)
        .flag("listen-peer-urls", format!("https://{address}:{PEER_PORT}"))
        .flag("initial-advertise-peer-urls", peer_url(seat))
        .flag("initial-cluster", members.join(","))
        .flag("initial-cluster-state", state)
        .flag("initial-cluster-token", roll.id())
        .flag("listen-metrics-urls", METRICS_URL)
        .flag("cert-file", server.certificate)
        .flag("key-file", server.key)
        .flag("client-cert-auth", true)
        .flag("trusted-ca-file", &ca)
        .flag("peer-cert-file", peer.certificate)
        .flag("peer-key-file", peer.key)
        .flag("peer-client-cert-auth", true)
        .flag("peer-trusted-ca-file", &ca)
        .flag("snapshot-count", 10_000)
        .flag("experimental-watch-progress-notify-interval", "5s");
    if node.is_alone() {
        // A lone member still sits out an election timeout, though nobody could answer.
        plan.command(Component::Etcd).flag("heartbeat-interval", 20).flag("election-timeout", 100);
    }
}

/// Whether this member has a leader, and can read through a quorum.
pub fn is_healthy() -> bool {
    let client = crate::kube::api::client().timeout_global(Some(Duration::from_secs(3)));
    let reply = client.build().new_agent().get(format!("{METRICS_URL}/health")).call();
    reply.is_ok_and(|reply| reply.status().is_success())
}
