//! The built-in pod network's routes, which lead straight to other nodes on the link.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;

use crate::api::Objects;
use crate::kube::nodes::NodeObject;
use crate::node::Node;
use crate::system::{self, PUBLIC};

/// Marks the routes that are the agent's to change.
const PROTOCOL: &str = "107";
const BATCH: &str = "/run/kimg/routes";

type Routes = BTreeMap<IpNet, IpAddr>;

pub fn follow(own: &Node, nodes: &Objects<NodeObject>) -> Result<()> {
    let (mut present, mut wanted) = (Routes::new(), Routes::new());
    for family in own.config.cluster.families() {
        let version = format!("-{}", family.version());
        present.extend(parse(&system::run("ip", &[&version, "route", "show", "proto", PROTOCOL])?));
        let route = |node: &NodeObject| {
            // A kubelet may register with any subnet, and must not draw other traffic to itself.
            let subnet = node.subnets().find(|subnet| family.pods.contains(subnet))?;
            let via = node.addresses().find(|it| it.is_ipv4() == subnet.addr().is_ipv4())?;
            own.link.addresses().all(|address| address != via).then_some((subnet, via))
        };
        let others = nodes.iter().filter(|(name, _)| *name != own.name.as_str());
        wanted.extend(others.filter_map(|(_, node)| route(node)));
    }
    let changes = changes(&present, &wanted);
    if changes.is_empty() {
        return Ok(());
    }
    system::write(BATCH, changes.join("\n"), PUBLIC)?;
    // One node that is off the link must not cost the others their routes.
    system::run("ip", &["-force", "-batch", BATCH]).map(drop)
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
