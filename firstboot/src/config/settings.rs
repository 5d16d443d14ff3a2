//! A cluster's settings: the meaning of its cluster file.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::names::distinct_names;
use super::ranges::{self, Ipv6Ranges};
use super::{
    AddonChoice, Backups, CloudConfigText, Component, DnsName, Endpoint, Flags, GeneratedSecret,
    Host, Job, ListedHost, Pool, Proxy, Registry, SecretName, Span, Store, is_label_word, pool,
};

pub const API_PORT: u16 = 6443;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Counts the changes that `kimg cluster apply` has made.
    #[serde(default)]
    pub revision: u32,
    /// Names the kubeconfig's cluster and context.
    pub name: DnsName,
    /// One, three or five addresses or DNS names.
    pub control_plane: Vec<Host>,
    /// Machines that run etcd and nothing else. With none, the control planes run it.
    #[serde(default)]
    pub etcd: Vec<Host>,
    /// Keeps Events in a second etcd cluster.
    #[serde(default)]
    pub events_etcd: bool,
    /// Where outside clients reach the API.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<Endpoint>,
    /// A free address that a healthy control plane holds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub floating_address: Option<Ipv4Addr>,
    /// More names for the API server's certificate.
    #[serde(default)]
    pub extra_names: Vec<Host>,
    /// A node gets a /24 of it.
    #[serde(default = "default_pod_range")]
    pub pod_range: Ipv4Net,
    #[serde(default = "default_service_range")]
    pub service_range: Ipv4Net,
    /// Makes the cluster dual-stack.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv6: Option<Ipv6Ranges>,
    #[serde(default = "default_dns_domain")]
    pub dns_domain: DnsName,
    /// Lets the nodes' own programs resolve `dns_domain`.
    #[serde(default)]
    pub dns_for_hosts: bool,
    /// The pod network. By default a node takes its image's, once and for all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cni: Option<Cni>,
    /// For each component, without the dashes.
    #[serde(default)]
    pub flags: BTreeMap<Component, Flags>,
    /// For every Node. A pool's are added.
    #[serde(default)]
    pub annotations: BTreeMap<String, String>,
    /// What sets some nodes apart from the others.
    #[serde(default)]
    pub pools: BTreeMap<String, Pool>,
    /// The `jwt` list of an AuthenticationConfiguration.
    #[serde(default)]
    pub oidc: Vec<Map<String, Value>>,
    /// The `rules` of an audit Policy.
    #[serde(default)]
    pub audit: Vec<Map<String, Value>>,
    /// For image pulls.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxy>,
    /// Mirrors, authorities and logins, by host.
    #[serde(default)]
    pub registries: BTreeMap<String, Registry>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub addons: BTreeMap<String, AddonChoice>,
    /// Secrets that control planes generate.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[serde(deserialize_with = "distinct_names")]
    pub secrets: BTreeMap<DnsName, GeneratedSecret>,
    /// Jobs that run once.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[serde(deserialize_with = "distinct_names")]
    pub jobs: BTreeMap<DnsName, Job>,
    /// The fleet's file. Once that has been read, its clusters' names stand in its place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fleet: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(feature = "schema", schemars(skip))]
    pub fleet_members: Vec<DnsName>,
    #[serde(default)]
    pub backup: Backups,
    #[serde(default = "default_certificate_lifetime")]
    pub certificate_lifetime: Span,
    /// For every node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cloud_config: Option<CloudConfigText>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secrets_in: Option<SecretName>,
    /// The machines that `kimg serve` netboots.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[serde(deserialize_with = "distinct_names")]
    pub hosts: BTreeMap<DnsName, ListedHost>,
}

fn default_pod_range() -> Ipv4Net {
    ranges::PODS
}

fn default_service_range() -> Ipv4Net {
    ranges::SERVICES
}

fn default_certificate_lifetime() -> Span {
    Span(365 * 24 * Span::HOUR.0)
}

fn default_dns_domain() -> DnsName {
    "cluster.local".parse().expect("a valid name")
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Cni {
    #[default]
    Bridge,
    KubeRouter,
    /// The image's other add-ons that are marked as the network.
    Addon,
    None,
}

/// A setting that is well formed, but cannot work.
#[derive(Debug)]
pub struct Invalid {
    /// The keys that lead to it.
    pub path: Vec<String>,
    pub cause: String,
    pub hint: &'static str,
}

impl Invalid {
    pub(super) fn new(key: &str, cause: String, hint: &'static str) -> Self {
        Self { path: vec![key.into()], cause, hint }
    }

    pub(super) fn within(mut self, tables: &[&str]) -> Self {
        self.path.splice(..0, tables.iter().map(|&key| key.into()));
        self
    }
}

impl Settings {
    /// A cluster in which all else has its default.
    pub fn new(name: DnsName, control_plane: Vec<Host>) -> Self {
        let given = serde_json::json!({ "name": name, "control_plane": control_plane });
        serde_json::from_value(given).expect("every other setting has a default")
    }

    pub fn check(&self) -> Result<(), Invalid> {
        self.check_machines()?;
        self.check_ranges()?;
        self.check_hosts()?;
        self.check_secrets()?;
        self.backup.check().map_err(|invalid| invalid.within(&["backup"]))?;
        if self.certificate_lifetime < Span(60) {
            let cause = "certificates could not be renewed in time".into();
            return Err(Invalid::new("certificate_lifetime", cause, "give a minute or more"));
        }
        pool::check_annotations(&self.annotations)?;
        let pools =
            self.pools.keys().filter(|name| !DnsName::is_spelled(name)).map(|it| ("pools", it));
        let addons =
            self.addons.keys().filter(|name| !is_label_word(name)).map(|it| ("addons", it));
        if let Some((table, name)) = pools.chain(addons).next() {
            let hint = "write it in lower-case letters, digits and hyphens, like `control-plane`";
            let invalid = Invalid::new(name, format!("nothing can be called {name:?}"), hint);
            return Err(invalid.within(&[table]));
        }
        for (name, pool) in &self.pools {
            pool.check().map_err(|invalid| invalid.within(&["pools", name]))?;
        }
        if let Some(proxy) = &self.proxy {
            proxy.check().map_err(|invalid| invalid.within(&["proxy"]))?;
        }
        for (name, registry) in &self.registries {
            registry.check(name).map_err(|invalid| invalid.within(&["registries"]))?;
        }
        for (component, flags) in &self.flags {
            let tables = ["flags", &component.to_string()];
            flags.check(*component).map_err(|invalid| invalid.within(&tables))?;
        }
        Ok(())
    }

    fn check_machines(&self) -> Result<(), Invalid> {
        let hint = "list each machine's address or DNS name";
        let (key, what) = match self.etcd[..] {
            [] => ("control_plane", "control planes"),
            _ => ("etcd", "etcd nodes"),
        };
        let count = self.etcd_seats().len();
        if ![1, 3, 5].contains(&count) {
            let cause = format!("a cluster has one, three or five {what}, not {count}");
            return Err(Invalid::new(key, cause, hint));
        }
        if self.control_plane.is_empty() {
            return Err(Invalid::new("control_plane", "there is no control plane".into(), hint));
        }
        let machines: Vec<_> = self.machines().collect();
        for (index, (key, host)) in machines.iter().enumerate() {
            if matches!(host, Host::Address(a) if a.is_loopback() || a.is_unspecified()) {
                return Err(Invalid::new(key, format!("other machines cannot reach {host}"), hint));
            }
            if machines[..index].iter().any(|(_, earlier)| earlier == host) {
                let hint = "give each its own; without `etcd`, the control planes run etcd";
                return Err(Invalid::new(key, format!("{host} is listed twice"), hint));
            }
        }
        Ok(())
    }

    /// Every name and address that belongs to a particular machine, with the key that lists it.
    pub(super) fn machines(&self) -> impl Iterator<Item = (&'static str, Host)> {
        let listed = [("control_plane", &self.control_plane), ("etcd", &self.etcd)];
        let listed = listed
            .into_iter()
            .flat_map(|(key, hosts)| hosts.iter().map(move |host| (key, host.clone())));
        listed.chain(self.floating_address.map(|it| ("floating_address", Host::Address(it))))
    }

    /// The machines that run etcd.
    pub fn etcd_seats(&self) -> &[Host] {
        if self.etcd.is_empty() { &self.control_plane } else { &self.etcd }
    }

    pub fn stores(&self) -> &'static [Store] {
        if self.events_etcd { &[Store::Main, Store::Events] } else { &[Store::Main] }
    }

    /// Where clients reach the API.
    pub fn endpoint(&self) -> Endpoint {
        let host = self.floating_address.map_or(self.control_plane[0].clone(), Host::Address);
        self.endpoint.clone().unwrap_or(Endpoint { host, port: API_PORT })
    }

    /// Not if kube-router is told to do its work.
    pub fn has_kube_proxy(&self) -> bool {
        let flags = self.flags.get(&Component::KubeRouter);
        let is_replaced = flags.and_then(|it| it.0.get("run-service-proxy"));
        self.cni != Some(Cni::KubeRouter) || is_replaced.is_none_or(|value| value != "true")
    }
}
