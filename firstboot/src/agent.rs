//! Takes a booted machine to a Ready node, then stays to serve the baked images.
//!
//! Every step can be repeated, so the answer to any failure or interruption is to start over.

use std::convert::Infallible;
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::Component::*;
use kimg_firstboot::config::{Cni, DnsName, NodeConfig, Version};
use kimg_firstboot::kubeconfig::ADMINS;
use kimg_firstboot::layout::{BAKED_IMAGES, KUBELET};
use kimg_firstboot::pki::Subject;
use kimg_firstboot::progress::LAST_STEP;

use crate::etcd::founding::Founding;
use crate::host::Link;
use crate::kube::api::Api;
use crate::kube::objects;
use crate::metadata::Metadata;
use crate::plan::{Node, Plan};
use crate::record::Record;
use crate::registry::{self, BakedImages};
use crate::step::{Poll, Reported, Step, step};
use crate::system::{self, PRIVATE};
use crate::{cni, etcd, host, kube, metadata, services};

const RETRY_AFTER: Duration = Duration::from_secs(15);

pub fn run() -> Result<Infallible> {
    let images = Arc::new(BakedImages::open(Path::new(BAKED_IMAGES))?);
    let listener = TcpListener::bind(registry::ADDRESS).context(registry::ADDRESS)?;
    let served = images.clone();
    thread::spawn(|| served.serve(listener));

    while let Err(Reported) = bring_up(&images) {
        thread::sleep(RETRY_AFTER);
    }
    loop {
        thread::park();
    }
}

/// What this machine is meant to be.
struct Purpose {
    name: DnsName,
    config: Option<NodeConfig>,
    founding: Option<Founding>,
    metadata: Metadata,
}

fn bring_up(images: &BakedImages) -> Result<(), Reported> {
    let Purpose { name, config, founding, metadata } = step("metadata", learn_purpose)?;
    step("host", |step| host::set_up(step, &metadata, &name))?;
    let Some(config) = config else {
        return step(LAST_STEP, |step| {
            step.note("the user-data has no `kimg:` key, so this machine joins no cluster");
            Ok(())
        });
    };
    let link =
        step("network", |step| step.wait(|| host::find_among(&config.cluster.control_plane)))?;
    let record = |founding| Record {
        version: Version,
        name: name.clone(),
        founding,
        config: config.clone(),
    };
    let founding = step("founding", |step| {
        let founding = step.wait(|| etcd::settle(founding, &config))?;
        if !founding.complete {
            etcd::discard_attempt()?;
            record(founding).save()?;
        }
        Ok(founding)
    })?;
    let (node, api) = step("configuration", |_| {
        let pause_image = images.called("pause");
        let pause_image =
            pause_image.context("no baked image is called `pause`: add one to the recipe")?;
        let (address, in_container) = (link.address, system::in_container());
        let node = Node {
            name: &name,
            address,
            config: &config,
            founding,
            pause_image,
            in_container,
            metadata: &metadata,
        };
        configure(&node).map(|api| (node, api))
    })?;
    step("etcd", |step| {
        services::start(&[Etcd])?;
        services::wait_for(step, Etcd, || Ok(etcd::health()))?;
        if !founding.complete {
            record(Founding { complete: true, ..founding }).save()?;
        }
        Ok(())
    })?;
    start_kubernetes(&node, &link, &api, images)
}

/// A node that has founded its cluster goes by its record, and needs no metadata any more.
fn learn_purpose(step: &Step) -> Result<Purpose> {
    let founding = match Record::load()? {
        Some(Record { name, config, founding, .. }) if founding.complete => {
            let metadata = metadata::obtain(step, true)?;
            return Ok(Purpose { name, config: Some(config), founding: Some(founding), metadata });
        }
        record => record.map(|record| record.founding),
    };
    let metadata = metadata::obtain(step, false)?;
    let config = metadata.user_data.kimg.clone();
    ensure!(
        config.is_none() || Path::new(KUBELET).exists(),
        "the user-data describes a cluster, but this image has no {KUBELET}: extend kimg:lab"
    );
    Ok(Purpose {
        name: metadata.name().map_or_else(host::default_name, Ok)?,
        config,
        founding,
        metadata,
    })
}

fn configure(node: &Node) -> Result<Api> {
    Plan::new(node).apply(node)?;
    let admin = node.identity(&Subject::client("admin").in_group(ADMINS))?;
    let kubeconfig = kube::kubeconfig(node).embedding("admin", &admin);
    system::write("/etc/kubernetes/admin.conf", kubeconfig, PRIVATE)?;
    let agent = node.identity(&Subject::client("kimg:agent").in_group("system:masters"))?;
    Api::new(&node.config.secrets.ca.certificate, &agent)
}

fn start_kubernetes(
    node: &Node,
    link: &Link,
    api: &Api,
    images: &BakedImages,
) -> Result<(), Reported> {
    let cluster = &node.config.cluster;
    let has_network = cluster.cni == Cni::Bridge;
    step("api-server", |step| {
        services::start(&[KubeApiserver, Containerd])?;
        host::route_services(cluster.service_range, link)?;
        services::wait_for(step, KubeApiserver, || {
            Ok(api
                .unready()
                .map_or(Poll::Ready(()), |why| Poll::Pending(format!("/readyz ({why})"))))
        })
    })?;
    // Clients start only now: one that is turned away backs off for longer than the wait was.
    step("kubelet", |step| {
        let subnet = objects::register(api, node)?;
        if has_network {
            cni::set_up_bridge(subnet, link)?;
        }
        services::start(&[Kubelet, KubeControllerManager, KubeScheduler])?;
        objects::apply_manifest(api, "access", &node.values())?;
        let boot_id = fs_err::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let status = || Ok(objects::node_status(api, node, boot_id.trim(), has_network));
        services::wait_for(step, Kubelet, status)?;
        services::start(&[KubeProxy])
    })?;
    step(LAST_STEP, |step| {
        if !has_network {
            step.note("cni is `none`, so the node is not Ready until a pod network is installed");
        }
        match images.called("coredns") {
            Some(image) => apply_dns(api, node, image)?,
            None => step.note("no baked image is called `coredns`, so the cluster has no DNS"),
        }
        services::wait_for(step, KubeControllerManager, || Ok(objects::pod_prerequisites(api)))
    })
}

fn apply_dns(api: &Api, node: &Node, image: &str) -> Result<()> {
    // CoreDNS exits if it is told to forward and finds no server to forward to.
    let forward = if host::has_resolver()? { "forward . /etc/resolv.conf" } else { "" };
    let mut values = node.values();
    values.extend([("coredns_image", image.into()), ("forward", forward.into())]);
    objects::apply_manifest(api, "coredns", &values)
}
