//! The node config: all that user-data tells a node about its cluster.

mod addons;
mod backup;
pub mod cloud;
mod component;
mod deposit;
mod edition;
mod host;
mod keys;
mod names;
pub mod network;
mod pool;
mod proxy;
mod ranges;
mod refusal;
mod registry;
mod role;
mod secrets;
mod settings;
mod span;
mod token;
pub mod user_data;
pub mod yaml;

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use addons::{AddonChoice, GeneratedSecret, Job};
pub use backup::{Backups, Bucket};
pub use component::{Component, Flags, Store};
pub use deposit::{Deposit, SecretName};
pub use edition::{Edition, PUBLISHED_EDITION};
pub use host::{CloudConfigText, ListedHost, MacAddress};
pub use keys::{EncryptionKey, FormerToken, Keys, WorkerAuthorities};
pub use names::{DnsName, Endpoint, Host};
pub use pool::{Pool, is_label_word};
pub use proxy::Proxy;
pub use ranges::Family;
pub use refusal::Refusal;
pub use registry::{EVERY_REGISTRY, Mirror, Password, Registry};
pub use role::{HasName, Role, RoleName};
pub use secrets::{Epoch, EtcdSecrets, Invitation, SECRETS_MARKER, Secrets};
pub use settings::{API_PORT, Cni, Invalid, Settings};
pub use span::Span;
pub use token::JoinToken;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, bound = "R: Serialize + DeserializeOwned")]
pub struct NodeConfig<R = Role> {
    pub version: Version<1>,
    /// By default, the pool that has its role's name, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<DnsName>,
    pub cluster: Settings,
    #[serde(with = "yaml_serde::with::singleton_map")]
    pub role: R,
    /// By the registry's name, and the backups' bucket's.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub passwords: BTreeMap<String, Password>,
}

impl<R: HasName> NodeConfig<R> {
    pub fn with_role<S>(&self, role: S) -> NodeConfig<S> {
        let Self { pool, cluster, passwords, .. } = self;
        let (pool, cluster, passwords) = (pool.clone(), cluster.clone(), passwords.clone());
        NodeConfig { version: Version, pool, cluster, role, passwords }
    }

    fn check_settings(&self) -> anyhow::Result<()> {
        if let Err(invalid) = self.cluster.check() {
            bail!("kimg.cluster.{}: {}", invalid.path.join("."), invalid.cause);
        }
        if self.role.name() == RoleName::Etcd && self.cluster.etcd.is_empty() {
            bail!("the cluster has no etcd nodes: list them under `etcd` in its file");
        }
        match &self.pool {
            Some(name) if self.pool().is_none() => bail!("the cluster has no pool `{name}`"),
            _ => Ok(()),
        }
    }

    pub fn pool_name(&self) -> &str {
        self.pool.as_ref().map_or(self.role.name().as_str(), DnsName::as_str)
    }

    pub fn pool(&self) -> Option<&Pool> {
        self.cluster.pools.get(self.pool_name())
    }

    pub fn cloud_configs(&self) -> Vec<CloudConfigText> {
        self.cluster.cloud_configs(self.pool_name())
    }
}

impl NodeConfig {
    pub fn new(cluster: Settings, role: Role) -> Self {
        Self { version: Version, pool: None, cluster, role, passwords: BTreeMap::new() }
    }

    pub fn check(&self) -> anyhow::Result<()> {
        self.role.check().context("kimg.role")?;
        self.check_settings()
    }

    /// The etcd clusters in which this node has a member.
    pub fn stores(&self) -> &'static [Store] {
        match self.role {
            Role::ControlPlane { .. } if self.cluster.etcd.is_empty() => self.cluster.stores(),
            Role::Etcd { .. } => self.cluster.stores(),
            _ => &[],
        }
    }

    /// What runs on this node when it is healthy.
    pub fn services(&self) -> Vec<Component> {
        let runs = |component: &Component| match component {
            Component::Etcd | Component::EtcdEvents => {
                self.stores().iter().any(|store| store.component() == *component)
            }
            _ if matches!(self.role, Role::Etcd { .. }) => false,
            Component::Containerd | Component::Kubelet => true,
            Component::KubeProxy => self.cluster.has_kube_proxy(),
            _ => matches!(self.role, Role::ControlPlane { .. }),
        };
        Component::SERVICES.into_iter().filter(runs).collect()
    }
}

/// The version of a stored format, of which this program reads only `N`.
///
/// As a format's first field it is read first, so a newer file is refused for being newer, and
/// not for some key that came with that version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub struct Version<const N: u32>;

#[derive(Debug)]
pub struct UnknownVersion {
    found: u32,
    known: u32,
}

impl fmt::Display for UnknownVersion {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { found, known } = self;
        write!(f, "format version {found} needs a newer kimg: this one reads version {known}")
    }
}

impl std::error::Error for UnknownVersion {}

impl<const N: u32> TryFrom<u32> for Version<N> {
    type Error = UnknownVersion;

    fn try_from(found: u32) -> Result<Self, UnknownVersion> {
        if found == N { Ok(Self) } else { Err(UnknownVersion { found, known: N }) }
    }
}

impl<const N: u32> From<Version<N>> for u32 {
    fn from(_: Version<N>) -> u32 {
        N
    }
}

/// A parser's message about a file that holds secrets, less whatever of them it may quote.
pub fn redact(message: &str) -> String {
    // Parsers put whole values in double quotes. A key's lines can also turn up as field names.
    let message = match (message.split_once('"'), message.rsplit_once('"')) {
        (Some((before, _)), Some((_, after))) => format!("{before}(hidden){after}"),
        _ => message.to_owned(),
    };
    let looks_like_key = |part: &str| {
        part.len() > 20 && part.contains(char::is_uppercase)
            || JoinToken::try_from(part.to_owned()).is_ok()
    };
    let hide =
        |(index, part)| if index % 2 == 1 && looks_like_key(part) { "(hidden)" } else { part };
    message.split('`').enumerate().map(hide).collect::<Vec<_>>().join("`")
}
