//! What every node runs: containerd, the kubelet and kube-proxy.

use std::path::Path;

use kimg_firstboot::config::{Component, Invitation};
use kimg_firstboot::pki::Subject;
use serde_json::json;

use super::{Server, containerd, kubeconfig, plan_client};
use crate::certificates::KUBELET_CLIENT;
use crate::node::{Ca, Node};
use crate::plan::Content::{Private, Public, Template};
use crate::plan::Plan;

const CREDENTIAL_PROVIDERS: &str = "/usr/lib/kimg/credential-providers.yaml";
const KUBELET_DROP_INS: &str = "/etc/kubernetes/kubelet.conf.d";

pub fn plan(plan: &mut Plan, node: &Node) {
    containerd::plan(plan, node.config);
    kubelet(plan, node);
    kube_proxy(plan, node);
}

/// A control plane signs its kubelet's certificates itself.
pub fn plan_own_certificates(plan: &mut Plan, node: &Node) {
    let user = format!("system:node:{}", node.name);
    let client = Subject::client(&user).in_group("system:nodes");
    plan_client(plan, node, Server::Any, "kubelet", client);
    plan_client(plan, node, Server::Any, "kube-proxy", Subject::client("system:kube-proxy"));
    let serving = Subject::server(user, node.outer_hosts());
    let serving = plan.certificate("kubelet", Ca::Kubernetes, serving);
    plan.command(Component::Kubelet)
        .flag("tls-cert-file", serving.certificate)
        .flag("tls-private-key-file", serving.key);
}

/// A worker's kubelet asks the cluster for its certificates, and renews them.
pub fn plan_bootstrap(plan: &mut Plan, node: &Node, invitation: &Invitation) {
    plan.file(Ca::Kubernetes.files().certificate, Public(invitation.ca.pem().into()));
    let kubeconfig = kubeconfig(node, Server::Any);
    let proxy = kubeconfig.referring("kube-proxy", KUBELET_CLIENT, KUBELET_CLIENT);
    plan.file("/etc/kubernetes/kube-proxy.conf", Private(proxy));
    let bootstrap = Private(kubeconfig.with_token("joining", &invitation.join_token));
    let bootstrap = plan.file("/etc/kubernetes/bootstrap-kubelet.conf", bootstrap);
    plan.command(Component::Kubelet)
        .flag("bootstrap-kubeconfig", bootstrap)
        .flag("rotate-certificates", true)
        .flag("rotate-server-certificates", true);
}

fn kubelet(plan: &mut Plan, node: &Node) {
    let pool = node.config.pool().cloned().unwrap_or_default();
    let mut settings = json!(pool.kubelet);
    settings["apiVersion"] = "kubelet.config.k8s.io/v1beta1".into();
    settings["kind"] = "KubeletConfiguration".into();
    settings["registerWithTaints"] = json!(pool.taints);
    plan.file(format!("{KUBELET_DROP_INS}/20-pool.conf"), Public(settings.to_string()));
    let labels: Vec<_> =
        node.labels().iter().map(|(key, value)| format!("{key}={value}")).collect();
    let addresses: Vec<_> = node.link.addresses().map(|address| address.to_string()).collect();
    let config = plan.file("/var/lib/kubelet/config.yaml", Template);
    if Path::new(CREDENTIAL_PROVIDERS).exists() {
        plan.command(Component::Kubelet)
            .flag("image-credential-provider-config", CREDENTIAL_PROVIDERS)
            .flag(
                "image-credential-provider-bin-dir",
                CREDENTIAL_PROVIDERS.trim_end_matches(".yaml"),
            );
    }
    if node.in_container {
        plan.file(format!("{KUBELET_DROP_INS}/10-container.conf"), Template);
    }
    plan.command(Component::Kubelet)
        .flag("config", config)
        .flag("config-dir", KUBELET_DROP_INS)
        .flag("kubeconfig", "/etc/kubernetes/kubelet.conf")
        .flag("hostname-override", node.name)
        .flag("node-ip", addresses.join(","))
        .flag("node-labels", labels.join(","))
        .flag("provider-id", node.metadata.instance.provider_id.as_deref().unwrap_or_default());
}

fn kube_proxy(plan: &mut Plan, node: &Node) {
    let command = plan
        .command(Component::KubeProxy)
        .flag("kubeconfig", "/etc/kubernetes/kube-proxy.conf")
        .flag("hostname-override", node.name)
        .flag("cluster-cidr", node.config.cluster.list_ranges(|it| it.pods))
        .flag("proxy-mode", "iptables")
        // This would turn on route_localnet, and so let neighbours try the node's loopback.
        .flag("iptables-localhost-nodeports", false);
    if node.in_container {
        // The size of the connection table is the host's to set.
        command.flag("conntrack-max-per-core", 0);
    }
}
