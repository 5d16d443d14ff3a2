//! The pod network.

mod conflist;
pub mod kube_router;
mod routes;

use anyhow::Result;
use ipnet::IpNet;
use kimg_firstboot::addon::Index;
use kimg_firstboot::config::{Cni, Family};

use crate::api::Objects;
use crate::kube::nodes::NodeObject;
use crate::node::Node;
use crate::registry::BakedImages;
use crate::step::Poll;
use crate::system::{self, PUBLIC};
use crate::template::{self, Values};

const RULES: &str = "/run/kimg/bridge.nft";

pub fn default_for(images: &BakedImages, Index { addons, .. }: &Index) -> Cni {
    if addons.iter().any(|it| it.is_network && it.is_enabled && it.name != kube_router::IMAGE) {
        return Cni::Addon;
    }
    if images.called(kube_router::IMAGE).is_some() { Cni::KubeRouter } else { Cni::Bridge }
}

/// What needs no word from the cluster.
pub fn prepare(node: &Node) -> Result<()> {
    conflist::remove_stale(node.cni())?;
    for family in node.config.cluster.families() {
        if family.version() == 6 {
            fs_err::write("/proc/sys/net/ipv6/conf/all/forwarding", "1")?;
        }
        route_services(family, &node.link.interface)?;
        if node.cni() == Cni::Bridge {
            masquerade(family)?;
        }
    }
    Ok(())
}

/// Without a default route, the kernel would refuse the node's own connections to Services before
/// kube-proxy's rules could redirect them.
fn route_services(family: Family, interface: &str) -> Result<()> {
    let version = format!("-{}", family.version());
    if system::run("ip", &[&version, "route", "show", "default"])?.is_empty() {
        system::run("ip", &["route", "replace", &family.services.to_string(), "dev", interface])?;
    }
    Ok(())
}

fn masquerade(family: Family) -> Result<()> {
    let (ip, multicast) =
        if family.version() == 4 { ("ip", "224.0.0.0/4") } else { ("ip6", "ff00::/8") };
    let values = Values::from([
        ("ip", ip.into()),
        ("pod_range", family.pods.to_string()),
        ("multicast", multicast.into()),
    ]);
    system::write(RULES, template::render(RULES, &values)?, PUBLIC)?;
    system::run("nft", &["--file", RULES]).map(drop)
}

/// Lets pods start, if the node's Node has its subnets.
pub fn attach(node: &Node, own: &NodeObject) -> Result<()> {
    let subnets: Vec<IpNet> = own.subnets().collect();
    if subnets.is_empty() {
        return Ok(());
    }
    conflist::write(node, &subnets)?;
    if node.cni() == Cni::KubeRouter { kube_router::release(node) } else { Ok(()) }
}

/// Brings this node into line with the cluster's Nodes.
pub fn follow(node: &Node, nodes: &Objects<NodeObject>) -> Result<()> {
    nodes.get(node.name.as_str()).map_or(Ok(()), |own| attach(node, own))?;
    if node.cni() == Cni::Bridge { routes::follow(node, nodes) } else { Ok(()) }
}

pub fn restore_routes(node: &Node, nodes: &Objects<NodeObject>) -> Result<()> {
    let mut families = node.config.cluster.families();
    families.try_for_each(|family| route_services(family, &node.link.interface))?;
    follow(node, nodes)
}

pub fn is_up(node: &Node) -> Poll<()> {
    if node.cni() == Cni::KubeRouter { kube_router::is_healthy() } else { Poll::Ready(()) }
}
