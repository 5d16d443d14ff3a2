//! Node objects, as far as the agent reads them. Heartbeats change nothing that is kept here.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use serde::Deserialize;

pub const PATH: &str = "/api/v1/nodes";
/// The Leases that kubelets renew, each under its Node's name.
pub const HEARTBEATS: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
pub const CONTROL_PLANE_LABEL: &str = "node-role.kubernetes.io/control-plane";

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeObject {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Metadata {
    labels: BTreeMap<String, String>,
    annotations: Annotations,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Annotations {
    #[serde(rename = "kimg/addons")]
    addon_sets: String,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
    #[serde(rename = "providerID")]
    provider_id: Option<String>,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    addresses: Vec<Address>,
    conditions: Vec<Condition>,
    node_info: Info,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Address {
    r#type: String,
    address: String,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Condition {
    r#type: String,
    status: String,
    pub message: String,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Info {
    #[serde(rename = "bootID")]
    boot_id: String,
}

impl NodeObject {
    /// A kubelet can neither set this label nor remove it.
    pub fn is_control_plane(&self) -> bool {
        self.metadata.labels.contains_key(CONTROL_PLANE_LABEL)
    }

    /// The digest of one stage's add-ons, in the image that it has kept.
    pub fn addon_set(&self, stage: usize) -> &str {
        self.metadata.annotations.addon_sets.split(' ').nth(stage).unwrap_or_default()
    }

    pub fn subnets(&self) -> impl Iterator<Item = IpNet> {
        self.spec.pod_cidrs.iter().flat_map(|subnet| subnet.parse())
    }

    pub fn provider_id(&self) -> Option<&str> {
        self.spec.provider_id.as_deref()
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let internal = self.status.addresses.iter().filter(|it| it.r#type == "InternalIP");
        internal.flat_map(|it| it.address.parse())
    }

    pub fn address(&self) -> Option<Ipv4Addr> {
        self.addresses().find_map(|it| if let IpAddr::V4(it) = it { Some(it) } else { None })
    }

    pub fn has_address(&self, address: &str) -> bool {
        self.status.addresses.iter().any(|it| it.address == address)
    }

    pub fn boot_id(&self) -> &str {
        &self.status.node_info.boot_id
    }

    pub fn readiness(&self) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.r#type == "Ready")
    }

    pub fn is_ready(&self) -> bool {
        self.readiness().is_some_and(|ready| ready.status == "True")
    }

    /// Whether its kubelet still reports, Ready or not.
    pub fn is_live(&self) -> bool {
        self.readiness().is_none_or(|ready| ready.status != "Unknown")
    }
}
