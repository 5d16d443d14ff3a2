//! kube-router: routes by BGP, and NetworkPolicies.

use anyhow::Result;
use kimg_firstboot::config::Component;

use crate::api;
use crate::kube::{self, Server};
use crate::node::Node;
use crate::plan::CommandLine;
use crate::step::Poll;
use crate::system::{self, PUBLIC};

pub const IMAGE: &str = "kube-router";
/// Its manifest names this too.
const KUBECONFIG: &str = "/run/kimg/kube-router.conf";
const HEALTH: &str = "http://127.0.0.1:20244/healthz";

pub fn flags(node: &Node) -> Vec<String> {
    let cluster = &node.config.cluster;
    let mut command = CommandLine::default();
    command
        .flag("kubeconfig", "/var/lib/kube-router/kubeconfig")
        .flag("run-router", true)
        .flag("run-firewall", true)
        .flag("run-service-proxy", false)
        .flag("bgp-graceful-restart", true)
        .flag("enable-ipv6", cluster.ipv6.is_some())
        .flag("service-cluster-ip-range", cluster.list_ranges(|it| it.services))
        // It would ask EC2 about every Node, a second apart, before it starts.
        .flag("disable-source-dest-check", false)
        // It sees a new worker's annotations only at a sync.
        .flag("routes-sync-period", "1m")
        // That port would let any user of the node announce routes.
        .flag("gobgp-admin-port", 0);
    command.arguments(cluster.flags.get(&Component::KubeRouter))
}

/// kube-router reads its Node and the conflist once, as it starts. The kubelet holds the pod back
/// until this file exists, so it is written after those.
pub fn release(node: &Node) -> Result<()> {
    if system::read_if_present(KUBECONFIG)?.is_some() {
        return Ok(());
    }
    system::write(KUBECONFIG, kube::kubeconfig(node, Server::Any).for_pod(IMAGE), PUBLIC)
}

pub fn is_healthy() -> Poll<()> {
    if api::answers_well(HEALTH) {
        return Poll::Ready(());
    }
    Poll::Pending("kube-router: see `kubectl -n kube-system logs ds/kube-router`".into())
}
