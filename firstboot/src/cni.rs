//! The built-in pod network: a bridge on each node, and plain routes between nodes on one link.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::Result;
use ipnet::Ipv4Net;

use crate::host::Link;
use crate::kube::api::Objects;
use crate::kube::nodes::NodeObject;
use crate::plan::Node;
use crate::system::{self, PUBLIC};
use crate::template::{self, Values};

const CONFIG: &str = "/etc/cni/net.d/10-kimg-bridge.conflist";
const RULES: &str = "/run/kimg/bridge.nft";

/// Marks the routes that are the agent's to change.
const PROTOCOL: &str = "107";

type Routes = BTreeMap<Ipv4Net, Ipv4Addr>;

pub fn set_up_bridge(subnet: Ipv4Net, link: &Link) -> Result<()> {
    let mtu = fs_err::read_to_string(format!("/sys/class/net/{}/mtu", link.interface))?;
    let values = Values::from([("subnet", subnet.to_string()), ("mtu", mtu.trim().into())]);
    let config = template::render(&format!("templates{CONFIG}"), &values)?;
    // containerd loads its networks again at every write.
    if system::read_if_present(CONFIG)?.as_deref() != Some(config.as_bytes()) {
        system::write(CONFIG, config, PUBLIC)?;
    }
    Ok(())
}

pub fn masquerade(values: &Values) -> Result<()> {
    system::write(RULES, template::render(&format!("templates{RULES}"), values)?, PUBLIC)?;
    system::run("nft", &["--file", RULES]).map(drop)
}

/// Brings the bridge and the routes into line with the cluster's nodes.
pub fn connect(own: &Node, link: &Link, nodes: &Objects<NodeObject>) -> Result<()> {
    if let Some(subnet) = nodes.get(own.name.as_str()).and_then(NodeObject::subnet) {
        set_up_bridge(subnet, link)?;
    }
    let others = nodes.iter().filter(|(name, _)| *name != own.name.as_str());
    let routes = others.filter_map(|(_, node)| Some((node.subnet()?, node.address()?)));
    // A kubelet may register with any subnet, and must not draw other traffic to itself.
    let pods = own.config.cluster.pod_range;
    let wanted = routes.filter(|(subnet, via)| pods.contains(subnet) && *via != own.address);

    let present = parse(&system::run("ip", &["-4", "route", "show", "proto", PROTOCOL])?);
    let run = |change: &String| system::run("ip", &change.split(' ').collect::<Vec<_>>());
    // One node that is off the link must not cost the others their routes.
    let outcomes: Vec<_> = changes(&present, &wanted.collect()).iter().map(run).collect();
    outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
}

fn parse(table: &str) -> Routes {
    let route = |line: &str| {
        let mut words = line.split(' ');
        Some((words.next()?.parse().ok()?, words.nth(1)?.parse().ok()?))
    };
    table.lines().filter_map(route).collect()
}

fn changes(present: &Routes, wanted: &Routes) -> Vec<String> {
    let stale = present.keys().filter(|subnet| !wanted.contains_key(subnet));
    let missing = wanted.iter().filter(|(subnet, via)| present.get(subnet) != Some(via));
    let deletions = stale.map(|subnet| format!("route delete {subnet} proto {PROTOCOL}"));
    let add = |(subnet, via)| format!("route replace {subnet} via {via} proto {PROTOCOL}");
    deletions.chain(missing.map(add)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routes_follow_nodes_that_leave_or_move() {
        let kept = "10.244.0.0/24 via 192.0.2.1 dev eth0\n";
        let present = format!("{kept}10.244.1.0/24 via 192.0.2.2\n10.244.2.0/24 via 192.0.2.3");
        let wanted = format!("{kept}10.244.2.0/24 via 192.0.2.4");
        let expected = [
            "route delete 10.244.1.0/24 proto 107",
            "route replace 10.244.2.0/24 via 192.0.2.4 proto 107",
        ];
        assert_eq!(changes(&parse(&present), &parse(&wanted)), expected);
    }
}
