//! Takes a booted machine to a Ready node, then stays to look after it.
//!
//! Every step can be repeated, so the answer to any failure or interruption is to start over.

mod bring_up;
mod catch_up;
mod duties;
mod health;
mod lock;
mod server;

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, Once};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::{Cni, Deposit, DnsName, Edition, Host, NodeConfig, Role};
use kimg_firstboot::layout::{BAKED_IMAGES, KUBELET};
use kimg_firstboot::progress::LAST_STEP;
use kimg_firstboot::remote;

use crate::addons::{self, Addons};
use crate::api::Objects;
use crate::boot::medium::Medium;
use crate::etcd::seat::Seat;
use crate::etcd::succession;
use crate::host::Link;
use crate::kube::balancer::{self, Balancer};
use crate::kube::nodes::NodeObject;
use crate::metadata::Metadata;
use crate::node::Node;
use crate::record::Record;
use crate::registry::{self, BakedImages};
use crate::step::{self, Poll, Reported, Step, step};
use crate::{cloud, cni, edition, host, install, metadata, slots, system};

const RETRY_AFTER: Duration = Duration::from_secs(15);

/// What this machine is meant to be.
struct Purpose {
    name: DnsName,
    config: Option<NodeConfig>,
    edition: Option<Edition>,
    metadata: Metadata,
}

/// What the threads of a node's agent share.
struct Agent<'a> {
    node: &'a Node<'a>,
    /// A worker has none.
    seat: Option<Seat<'a>>,
    balancer: Balancer<'a>,
    known_nodes: Mutex<Objects<NodeObject>>,
    /// The one that this agent started with, if it was given any.
    edition: Option<Edition>,
    lock: lock::Lock,
    addons: Addons,
    in_role: Once,
    following: Once,
    /// Cuts short the pause after a failure.
    retry_now: Sender<()>,
}

pub fn run() -> Result<!> {
    let images = Arc::new(BakedImages::open(Path::new(BAKED_IMAGES))?);
    let listener = TcpListener::bind(registry::ADDRESS).context(registry::ADDRESS)?;
    let served = images.clone();
    thread::spawn(|| served.serve(listener));
    thread::spawn(end_overdue_trial);
    loop {
        let Err(Reported) = become_node(&images);
        revert_any_trial();
        thread::sleep(RETRY_AFTER);
    }
}

fn become_node(images: &BakedImages) -> Result<!, Reported> {
    let Purpose { name, config, edition, metadata } = step("metadata", learn_purpose)?;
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
            slots::keep()
        })?;
        rest();
    };
    let ((link, seat), index) =
        step("network", |step| Ok((find_place(step, &config)?, addons::index()?)))?;
    // The record keeps this, so that no later image changes a node's network.
    config.cluster.cni.get_or_insert(cni::default_for(images, &index));
    let node = Node {
        name: &name,
        link: &link,
        config: &config,
        images,
        addons: &index,
        in_container: system::in_container(),
        metadata: &metadata,
    };

    let (retry_now, retries) = mpsc::channel();
    let (agent, server, operators, clients) = step("agent", |_| {
        succession::carry_out(&node)?;
        node.baked("pause")?;
        if node.cni() == Cni::KubeRouter {
            node.baked(cni::kube_router::IMAGE)?;
        }
        let operators = TcpListener::bind((Ipv4Addr::UNSPECIFIED, remote::PORT));
        let operators = operators.with_context(|| format!("port {}", remote::PORT))?;
        let clients = TcpListener::bind(balancer::ADDRESS).context(balancer::ADDRESS)?;
        let server = remote::Server::new(&config.role)?;
        Ok((Agent::new(&node, seat, edition, retry_now)?, server, operators, clients))
    })?;
    thread::scope(|scope| {
        scope.spawn(|| duties::outlast_clock_corrections(&node));
        scope.spawn(|| agent.serve(&server, &operators));
        agent.take_up_seats_duties(scope);
        if !node.is_alone() && !matches!(config.role, Role::Etcd { .. }) {
            scope.spawn(|| agent.balancer.keep_checking());
            scope.spawn(|| agent.balancer.serve(&clients));
        }
        loop {
            let Err(Reported) = agent.bring_up(scope);
            revert_any_trial();
            let _ = retries.recv_timeout(RETRY_AFTER);
        }
    })
}

fn revert_any_trial() {
    if edition::is_on_trial() {
        let why = step::unfinished().unwrap_or("the operator did not confirm them in time".into());
        let Err(error) = edition::revert(&why);
        eprintln!("{error:#}");
    }
}

fn end_overdue_trial() {
    if let Some(deadline) = edition::noted().ok().flatten().and_then(|note| note.deadline) {
        thread::sleep(deadline.saturating_sub(edition::uptime()));
        revert_any_trial();
    }
}

fn rest() -> ! {
    loop {
        thread::park();
    }
}

fn learn_purpose(step: &Step) -> Result<Purpose> {
    if let Some(image) = slots::close_lost_trial()? {
        step.note(&format!("the image {image} failed its trial, so this is the one before"));
    }
    let (name, config, mut metadata) = recall_or_ask(step)?;
    let edition = edition::noted()?.map(|note| note.edition);
    let config = match (config, &edition) {
        (Some(config), Some(edition)) => Some(config.adopting(edition)?),
        (config, _) => config,
    };
    config.iter().try_for_each(|config| metadata.follow(config))?;
    Ok(Purpose { name, config, edition, metadata })
}

/// A node that is settled in its cluster goes by its record, and needs no metadata any more.
fn recall_or_ask(step: &Step) -> Result<(DnsName, Option<NodeConfig>, Metadata)> {
    if let Some(Record { name, config, .. }) = Record::load()?.filter(Record::is_settled) {
        return Ok((name, Some(config), metadata::obtain(step, true, host::network::apply)?));
    }
    let metadata = metadata::obtain(step, false, host::network::apply)?;
    let config = match &metadata.user_data.deposited {
        Some(deposited) => Some(redeem(deposited, &metadata)?),
        None => metadata.user_data.kimg.clone(),
    };
    ensure!(
        config.is_none() || Path::new(KUBELET).exists(),
        "the user-data describes a cluster, but this image has no {KUBELET}: extend kimg:lab"
    );
    Ok((metadata.name().map_or_else(host::default_name, Ok)?, config, metadata))
}

fn redeem(config: &NodeConfig<Deposit>, metadata: &Metadata) -> Result<NodeConfig> {
    let name = config.cluster.secrets_in.as_ref().context("kimg.cluster lacks `secrets_in`")?;
    let redeemed = cloud::fetch_secrets(metadata, name).and_then(|it| config.redeem(&it));
    redeemed.with_context(|| format!("cannot take the keys from {name}"))
}

/// The node's addresses and, unless it is a worker, which entry of its role's list it is.
fn find_place(step: &Step, config: &NodeConfig) -> Result<(Link, Option<Host>)> {
    let NodeConfig { cluster, role, .. } = config;
    let find = |seats| match host::find_among(seats)? {
        // Its address may have been listed since its user-data was made.
        pending @ Poll::Pending(_) => catch_up::with_control_planes(config).map(|()| pending),
        found => Ok(found),
    };
    let among = |seats| step.wait(|| find(seats)).map(|(link, seat)| (link, Some(seat)));
    let (link, seat) = match role {
        Role::Etcd { .. } => return among(&cluster.etcd),
        Role::ControlPlane { .. } => among(&cluster.control_plane)?,
        Role::Worker(_) => (step.wait(|| host::find_towards(&cluster.control_plane))?, None),
    };
    Ok((if cluster.ipv6.is_some() { step.wait(|| link.with_ipv6())? } else { link }, seat))
}

impl<'a> Agent<'a> {
    fn new(
        node: &'a Node,
        seat: Option<Host>,
        edition: Option<Edition>,
        retry_now: Sender<()>,
    ) -> Result<Self> {
        let seat = seat.zip(node.config.role.towards_etcd());
        Ok(Self {
            node,
            seat: seat.map(|(host, means)| Seat::new(node, host, means)).transpose()?,
            balancer: Balancer::new(node),
            known_nodes: Mutex::default(),
            edition,
            lock: lock::Lock::default(),
            addons: Addons::default(),
            in_role: Once::new(),
            following: Once::new(),
            retry_now,
        })
    }
}
