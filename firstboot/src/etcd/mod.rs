//! This node's etcd member.

pub mod founding;

use std::path::Path;

use anyhow::{Result, bail};
use kimg_firstboot::config::{Component, NodeConfig};
use kimg_firstboot::pki::{Subject, random};
use time::OffsetDateTime;

use self::founding::{Decision, Founding, Situation};
use crate::plan::{Ca, Node, Plan};
use crate::step::Poll;

const DATA: &str = "/var/lib/etcd";
const MEMBER: &str = "/var/lib/etcd/member";
/// Without its log, etcd takes a member for new.
const LOG: &str = "/var/lib/etcd/member/wal";
pub const CLIENT_URL: &str = "https://127.0.0.1:2379";
const METRICS_URL: &str = "http://127.0.0.1:2381";

/// Decides on the founding that etcd is to start under. A new one is not yet recorded.
pub fn settle(founding: Option<Founding>, config: &NodeConfig) -> Result<Poll<Founding>> {
    let now = OffsetDateTime::now_utc();
    let has_data = if founding.is_some() { holds_files(LOG)? } else { holds_files(MEMBER)? };
    let permit = config.secrets.earliest()..config.found_until;
    Ok(match founding::decide(&Situation { founding, has_data, now, permit }) {
        Decision::Found => Poll::Ready(Founding { id: random(), complete: false }),
        Decision::Resume(founding) => Poll::Ready(founding),
        Decision::AwaitClock => {
            Poll::Pending(format!("the clock to be set: it says {}", now.date()))
        }
        Decision::Refuse(refusal) => bail!(refusal.explain()),
    })
}

fn holds_files(folder: &str) -> Result<bool> {
    Ok(Path::new(folder).try_exists()? && fs_err::read_dir(folder)?.next().is_some())
}

/// Removes what an interrupted founding left, which etcd may be unable to start from.
pub fn discard_attempt() -> Result<()> {
    if Path::new(MEMBER).try_exists()? {
        crate::services::stop(Component::Etcd)?;
        fs_err::remove_dir_all(MEMBER)?;
    }
    Ok(())
}

pub fn plan(plan: &mut Plan, node: &Node) {
    let Node { name, address, .. } = node;
    // etcd's gateway dials its own server with the serving certificate.
    let subject = Subject { client: true, ..Subject::server(name.as_str(), node.own_hosts()) };
    let server = plan.certificate("etcd/server", Ca::Etcd, subject.clone());
    let peer = plan.certificate("etcd/peer", Ca::Etcd, subject);
    let ca = Ca::Etcd.files().certificate;
    let client_url = format!("https://{address}:2379");
    let peer_url = format!("https://{address}:2380");
    plan.command(Component::Etcd)
        .flag("name", name)
        .flag("data-dir", DATA)
        .flag("listen-client-urls", format!("{CLIENT_URL},{client_url}"))
        .flag("advertise-client-urls", client_url)
        .flag("listen-peer-urls", &peer_url)
        .flag("initial-advertise-peer-urls", &peer_url)
        .flag("initial-cluster", format!("{name}={peer_url}"))
        .flag("initial-cluster-token", hex::encode(node.founding.id))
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

pub fn health() -> Poll<()> {
    let client = crate::kube::api::client().build().new_agent();
    match client.get(format!("{METRICS_URL}/health")).call() {
        Ok(response) if response.status().is_success() => Poll::Ready(()),
        Ok(_) => Poll::Pending("etcd to elect a leader".into()),
        Err(error) => Poll::Pending(format!("etcd to answer ({error})")),
    }
}
