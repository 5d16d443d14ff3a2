//! Takes a booted machine to a Ready node, then stays to look after it.
//!
//! Every step can be repeated, so the answer to any failure or interruption is to start over.

mod bring_up;
mod duties;
mod server;

use std::convert::Infallible;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, Once};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::{Cni, Deposit, DnsName, Host, NodeConfig, Role};
use kimg_firstboot::layout::{BAKED_IMAGES, KUBELET};
use kimg_firstboot::progress::LAST_STEP;
use kimg_firstboot::remote;

use crate::boot::medium::Medium;
use crate::etcd::seat::Seat;
use crate::host::Link;
use crate::kube::api::Objects;
use crate::kube::balancer::{self, Balancer};
use crate::kube::nodes::NodeObject;
use crate::metadata::Metadata;
use crate::plan::Node;
use crate::record::Record;
use crate::registry::{self, BakedImages};
use crate::step::{Reported, Step, step};
use crate::{cloud, cni, host, install, metadata, system};

const RETRY_AFTER: Duration = Duration::from_secs(15);

/// What this machine is meant to be.
struct Purpose {
    name: DnsName,
    config: Option<NodeConfig>,
    metadata: Metadata,
}

/// What the threads of a node's agent share.
struct Agent<'a> {
    node: &'a Node<'a>,
    /// A worker has none.
    seat: Option<Seat<'a>>,
    balancer: Balancer<'a>,
    known_nodes: Mutex<Objects<NodeObject>>,
    in_role: Once,
    following: Once,
    /// Cuts short the pause after a failure.
    retry_now: Sender<()>,
}

pub fn run() -> Result<Infallible> {
    let images = Arc::new(BakedImages::open(Path::new(BAKED_IMAGES))?);
    let listener = TcpListener::bind(registry::ADDRESS).context(registry::ADDRESS)?;
    let served = images.clone();
    thread::spawn(|| served.serve(listener));
    loop {
        let Err(Reported) = become_node(&images);
        thread::sleep(RETRY_AFTER);
    }
}

fn become_node(images: &BakedImages) -> Result<Infallible, Reported> {
    let Purpose { name, config, metadata } = step("metadata", learn_purpose)?;
    if Medium::is_in_use() {
        if let Some(wanted) = &metadata.user_data.cloud_config.install {
            step("install", |step| install::run(step, wanted))?;
            rest();
        }
        step("memory", |_| {
            ensure!(
                config.iter().all(|config| matches!(config.role, Role::Worker(_))),
                "only a worker can run from memory. Give this machine's cloud-config an `install` key"
            );
            Ok(())
        })?;
    }
    step("host", |step| host::set_up(step, &metadata, &name))?;
    let Some(mut config) = config else {
        step(LAST_STEP, |step| {
            step.note("the user-data has no `kimg:` key, so this machine joins no cluster");
            Ok(())
        })?;
        rest();
    };
    let (link, seat) = step("network", |step| find_place(step, &config))?;
    // The record keeps this, so that no later image changes a node's network.
    config.cluster.cni.get_or_insert(cni::default_for(images));
    let node = Node {
        name: &name,
        link: &link,
        config: &config,
        images,
        in_container: system::in_container(),
        metadata: &metadata,
    };

    let (retry_now, retries) = mpsc::channel();
    let (agent, server, operators, clients) = step("agent", |_| {
        node.baked("pause")?;
        if node.cni() == Cni::KubeRouter {
            node.baked(cni::kube_router::IMAGE)?;
        }
        let operators = TcpListener::bind((Ipv4Addr::UNSPECIFIED, remote::PORT));
        let operators = operators.with_context(|| format!("port {}", remote::PORT))?;
        let clients = TcpListener::bind(balancer::ADDRESS).context(balancer::ADDRESS)?;
        let server = remote::Server::new(&config.role)?;
        Ok((Agent::new(&node, seat, retry_now)?, server, operators, clients))
    })?;
    thread::scope(|scope| {
        scope.spawn(duties::outlast_clock_corrections);
        scope.spawn(|| agent.serve(&server, &operators));
        if !node.is_alone() && !matches!(config.role, Role::Etcd { .. }) {
            scope.spawn(|| agent.balancer.keep_checking());
            scope.spawn(|| agent.balancer.serve(&clients));
        }
        loop {
            let Err(Reported) = agent.bring_up(scope);
            let _ = retries.recv_timeout(RETRY_AFTER);
        }
    })
}

fn rest() -> ! {
    loop {
        thread::park();
    }
}

/// A node that is settled in its cluster goes by its record, and needs no metadata any more.
fn learn_purpose(step: &Step) -> Result<Purpose> {
    if let Some(Record { name, config, .. }) = Record::load()?.filter(Record::is_settled) {
        return Ok(Purpose { name, config: Some(config), metadata: metadata::obtain(step, true)? });
    }
    let metadata = metadata::obtain(step, false)?;
    let config = match &metadata.user_data.deposited {
        Some(deposited) => Some(redeem(deposited, &metadata)?),
        None => metadata.user_data.kimg.clone(),
    };
    ensure!(
        config.is_none() || Path::new(KUBELET).exists(),
        "the user-data describes a cluster, but this image has no {KUBELET}: extend kimg:lab"
    );
    Ok(Purpose { name: metadata.name().map_or_else(host::default_name, Ok)?, config, metadata })
}

fn redeem(config: &NodeConfig<Deposit>, metadata: &Metadata) -> Result<NodeConfig> {
    let name = config.cluster.secrets_in.as_ref().context("kimg.cluster lacks `secrets_in`")?;
    let redeemed = cloud::fetch_secrets(metadata, name).and_then(|it| config.redeem(&it));
    redeemed.with_context(|| format!("cannot take the keys from {name}"))
}

/// The node's addresses and, unless it is a worker, which entry of its role's list it is.
fn find_place(
    step: &Step,
    NodeConfig { cluster, role, .. }: &NodeConfig,
) -> Result<(Link, Option<Host>)> {
    let among =
        |seats| step.wait(|| host::find_among(seats)).map(|(link, seat)| (link, Some(seat)));
    let (link, seat) = match role {
        Role::Etcd { .. } => return among(&cluster.etcd),
        Role::ControlPlane { .. } => among(&cluster.control_plane)?,
        Role::Worker(_) => (step.wait(|| host::find_towards(&cluster.control_plane))?, None),
    };
    Ok((if cluster.ipv6.is_some() { step.wait(|| link.with_ipv6())? } else { link }, seat))
}

impl<'a> Agent<'a> {
    fn new(node: &'a Node, seat: Option<Host>, retry_now: Sender<()>) -> Result<Self> {
        let seat = seat.zip(node.config.role.towards_etcd());
        Ok(Self {
            node,
            seat: seat.map(|(host, means)| Seat::new(node, host, means)).transpose()?,
            balancer: Balancer::new(node),
            known_nodes: Mutex::default(),
            in_role: Once::new(),
            following: Once::new(),
            retry_now,
        })
    }
}
