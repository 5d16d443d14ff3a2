//! What every node runs: containerd, the kubelet and kube-proxy.

use kimg_firstboot::config::Component;
use kimg_firstboot::pki::Subject;

use super::plan_client;
use crate::plan::Content::Template;
use crate::plan::{Ca, Node, Plan};

const KUBELET_DROP_INS: &str = "/etc/kubernetes/kubelet.conf.d";

pub fn plan(plan: &mut Plan, node: &Node) {
    plan.file("/etc/containerd/certs.d/_default/hosts.toml", Template);
    let config = plan.file("/etc/containerd/config.toml", Template);
    plan.command(Component::Containerd).flag("config", config);
    kubelet(plan, node);
    kube_proxy(plan, node);
}

fn kubelet(plan: &mut Plan, node: &Node) {
    let user = format!("system:node:{}", node.name);
    let client = Subject::client(&user).in_group("system:nodes");
    let kubeconfig = plan_client(plan, node, "kubelet", client);
    let serving = Subject::server(user, vec![node.name.to_string(), node.address.to_string()]);
    let serving = plan.certificate("kubelet", Ca::Kubernetes, serving);
    let config = plan.file("/var/lib/kubelet/config.yaml", Template);
    if node.in_container {
        plan.file(format!("{KUBELET_DROP_INS}/10-container.conf"), Template);
    }
    plan.command(Component::Kubelet)
        .flag("config", config)
        .flag("config-dir", KUBELET_DROP_INS)
        .flag("kubeconfig", kubeconfig)
        .flag("hostname-override", node.name)
        .flag("node-ip", node.address)
        .flag("tls-cert-file", serving.certificate)
        .flag("tls-private-key-file", serving.key);
    let labels = node.metadata.labels().into_iter().map(|(key, value)| format!("{key}={value}"));
    plan.command(Component::Kubelet)
        .flag("node-labels", labels.collect::<Vec<_>>().join(","))
        .flag("provider-id", node.metadata.instance.provider_id.as_deref().unwrap_or_default());
}

fn kube_proxy(plan: &mut Plan, node: &Node) {
    let kubeconfig = plan_client(plan, node, "kube-proxy", Subject::client("system:kube-proxy"));
    let command = plan
        .command(Component::KubeProxy)
        .flag("kubeconfig", kubeconfig)
        .flag("hostname-override", node.name)
        .flag("cluster-cidr", node.config.cluster.pod_range)
        .flag("proxy-mode", "iptables")
        // This would turn on route_localnet, and so let neighbours try the node's loopback.
        .flag("iptables-localhost-nodeports", false);
    if node.in_container {
        // The size of the connection table is the host's to set.
        command.flag("conntrack-max-per-core", 0);
    }
}
