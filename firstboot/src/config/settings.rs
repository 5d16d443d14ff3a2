//! A cluster's settings: the meaning of its cluster file.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::{DnsName, Endpoint, Host, Pool, Proxy};

pub const API_PORT: u16 = 6443;

/// The prefix length of each node's share of the pod range.
pub const NODE_PREFIX: u8 = 24;

/// The agent must know where etcd's data is, who its members are, and where the API answers.
const RESERVED_FLAGS: [(Component, &str); 10] = [
    (Component::Etcd, "config-file"),
    (Component::Etcd, "data-dir"),
    (Component::Etcd, "force-new-cluster"),
    (Component::Etcd, "initial-cluster"),
    (Component::Etcd, "initial-cluster-state"),
    (Component::Etcd, "initial-cluster-token"),
    (Component::Etcd, "name"),
    (Component::Etcd, "wal-dir"),
    (Component::KubeApiserver, "bind-address"),
    (Component::KubeApiserver, "secure-port"),
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub name: DnsName,
    pub control_plane: Vec<Host>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<Endpoint>,
    /// More names for the API server's certificate.
    #[serde(default)]
    pub extra_names: Vec<Host>,
    #[serde(default = "default_pod_range")]
    pub pod_range: Ipv4Net,
    #[serde(default = "default_service_range")]
    pub service_range: Ipv4Net,
    #[serde(default = "default_dns_domain")]
    pub dns_domain: DnsName,
    #[serde(default)]
    pub cni: Cni,
    #[serde(default)]
    pub flags: BTreeMap<Component, Flags>,
    #[serde(default)]
    pub pools: BTreeMap<String, Pool>,
    /// The `jwt` list of an AuthenticationConfiguration.
    #[serde(default)]
    pub oidc: Vec<Map<String, Value>>,
    /// The `rules` of an audit Policy.
    #[serde(default)]
    pub audit: Vec<Map<String, Value>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxy>,
}

fn default_pod_range() -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(10, 244, 0, 0), 16)
}

fn default_service_range() -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 12)
}

fn default_dns_domain() -> DnsName {
    "cluster.local".parse().expect("a valid name")
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cni {
    #[default]
    Bridge,
    None,
}

/// A program that the agent configures. Its binary and its unit have the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Component {
    Containerd,
    Etcd,
    KubeApiserver,
    KubeControllerManager,
    KubeScheduler,
    Kubelet,
    KubeProxy,
}

impl Component {
    pub const ALL: [Self; 7] = [
        Self::Containerd,
        Self::Etcd,
        Self::KubeApiserver,
        Self::KubeControllerManager,
        Self::KubeScheduler,
        Self::Kubelet,
        Self::KubeProxy,
    ];
    pub const OF_WORKERS: [Self; 3] = [Self::Containerd, Self::Kubelet, Self::KubeProxy];
}

impl fmt::Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// Values of command-line flags, by their names without the dashes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Flags(pub BTreeMap<String, String>);

impl<'de> Deserialize<'de> for Flags {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "a flag's value must be text, a whole number, true or false")]
        enum Given {
            Text(String),
            Number(i64),
            Switch(bool),
        }
        let flags = BTreeMap::<String, Given>::deserialize(deserializer)?;
        let as_text = |(name, value)| match value {
            Given::Text(text) => (name, text),
            Given::Number(number) => (name, number.to_string()),
            Given::Switch(on) => (name, on.to_string()),
        };
        Ok(Self(flags.into_iter().map(as_text).collect()))
    }
}

/// A setting that is well formed, but cannot work.
#[derive(Debug)]
pub struct Invalid {
    /// The keys that lead to it.
    pub path: Vec<String>,
    pub cause: String,
    pub hint: &'static str,
}

fn invalid(path: &[&str], cause: String, hint: &'static str) -> Result<(), Invalid> {
    Err(Invalid { path: path.iter().map(|&key| key.into()).collect(), cause, hint })
}

impl Settings {
    /// A cluster in which all else has its default.
    pub fn new(name: DnsName, control_plane: Vec<Host>) -> Self {
        let given = serde_json::json!({ "name": name, "control_plane": control_plane });
        serde_json::from_value(given).expect("every other setting has a default")
    }

    pub fn check(&self) -> Result<(), Invalid> {
        self.check_control_plane()?;
        self.check_ranges()?;
        for (name, pool) in &self.pools {
            if let Some((key, cause, hint)) = pool.fault() {
                return invalid(&["pools", name, key], cause, hint);
            }
        }
        if let Some((key, cause, hint)) = self.proxy.as_ref().and_then(Proxy::fault) {
            return invalid(&["proxy", key], cause, hint);
        }
        self.check_flags()
    }

    fn check_control_plane(&self) -> Result<(), Invalid> {
        let hosts = &self.control_plane;
        let is_local = |host: &&Host| matches!(host, Host::Address(a) if a.is_loopback() || a.is_unspecified());
        let is_repeated = |host: &&Host| hosts.iter().filter(|other| other == host).count() > 1;
        let cause = if ![1, 3, 5].contains(&hosts.len()) {
            format!("a cluster has one, three or five control planes, not {}", hosts.len())
        } else if let Some(host) = hosts.iter().find(is_local) {
            format!("other machines cannot reach {host}")
        } else if let Some(host) = hosts.iter().find(is_repeated) {
            format!("{host} is listed twice")
        } else {
            return Ok(());
        };
        invalid(&["control_plane"], cause, "list each control plane's address or DNS name")
    }

    fn check_ranges(&self) -> Result<(), Invalid> {
        // The controller manager and the API server set these bounds.
        let pods = ("pod_range", self.pod_range, NODE_PREFIX - 16..=NODE_PREFIX);
        let services = ("service_range", self.service_range, 12..=28);
        let apart = "choose ranges apart from each other and from the machines' network";
        for (key, range, prefixes) in [pods, services] {
            if range != range.trunc() {
                let cause = format!("{range} is an address within {}", range.trunc());
                return invalid(&[key], cause, "write the range's first address");
            }
            if !prefixes.contains(&range.prefix_len()) {
                let (least, most) = prefixes.into_inner();
                let cause = format!("{key} must be between /{least} and /{most}");
                return invalid(&[key], cause, "choose a range of that size");
            }
            let within = |host: &&Host| matches!(host, Host::Address(a) if range.contains(a));
            if let Some(host) = self.control_plane.iter().find(within) {
                return invalid(&["control_plane"], format!("{host} is in {key}, {range}"), apart);
            }
        }
        let (pods, services) = (self.pod_range, self.service_range);
        if pods.contains(&services) || services.contains(&pods) {
            let key = if pods == default_pod_range() { "service_range" } else { "pod_range" };
            let cause = format!("pod_range, {pods}, overlaps service_range, {services}");
            return invalid(&[key], cause, apart);
        }
        Ok(())
    }

    fn check_flags(&self) -> Result<(), Invalid> {
        for (component, flags) in &self.flags {
            for (name, value) in &flags.0 {
                let is_name = name.starts_with(|c: char| c.is_ascii_lowercase())
                    && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
                let path = ["flags", &component.to_string(), name];
                if RESERVED_FLAGS.contains(&(*component, name)) {
                    let cause = format!("the agent relies on {component}'s `{name}` as it is");
                    return invalid(&path, cause, "leave that flag out");
                }
                if !is_name || value.contains('\0') {
                    let hint = "write a flag as `name = \"value\"`, without its dashes";
                    return invalid(&path, format!("`{name}` cannot be passed as a flag"), hint);
                }
            }
        }
        Ok(())
    }

    /// Where clients reach the API.
    pub fn endpoint(&self) -> Endpoint {
        let first_node = || Endpoint { host: self.control_plane[0].clone(), port: API_PORT };
        self.endpoint.clone().unwrap_or_else(first_node)
    }

    /// The address of the `kubernetes` Service.
    pub fn api_service(&self) -> Ipv4Addr {
        self.service_address(1)
    }

    pub fn dns_service(&self) -> Ipv4Addr {
        self.service_address(10)
    }

    fn service_address(&self, index: u32) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.service_range.network().to_bits() + index)
    }
}
