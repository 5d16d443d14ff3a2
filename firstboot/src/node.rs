//! What a node knows of itself once it has a config and an address, and the authorities it signs with.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use kimg_firstboot::addon::Index;
use kimg_firstboot::config::{Cni, DnsName, NodeConfig, Role, Secrets};
use kimg_firstboot::layout::POOL_LABEL;
use kimg_firstboot::pki::{Authority, Identity, Key, Subject};
use time::{Duration, OffsetDateTime};

use crate::host::Link;
use crate::metadata::Metadata;
use crate::registry::BakedImages;
use crate::template::Values;

pub const PKI: &str = "/etc/kubernetes/pki";

pub struct Node<'a> {
    pub name: &'a DnsName,
    pub link: &'a Link,
    pub config: &'a NodeConfig,
    pub images: &'a BakedImages,
    pub addons: &'a Index,
    pub in_container: bool,
    pub metadata: &'a Metadata,
}

impl Node<'_> {
    /// Whether this is the only control plane, so that elections are a waste of time.
    pub fn is_alone(&self) -> bool {
        self.config.role.secrets().is_some() && self.config.cluster.control_plane.len() == 1
    }

    pub fn cni(&self) -> Cni {
        self.config.cluster.cni.unwrap_or_default()
    }

    /// The full name of a baked image that the node cannot do without.
    pub fn baked(&self, name: &str) -> Result<&str> {
        let missing = || format!("no baked image is called `{name}`: add one to the recipe");
        self.images.called(name).with_context(missing)
    }

    /// How other machines know this one.
    pub fn outer_hosts(&self) -> Vec<String> {
        let addresses = self.link.addresses().map(|address| address.to_string());
        [self.name.to_string()].into_iter().chain(addresses).collect()
    }

    pub fn own_hosts(&self) -> Vec<String> {
        [self.outer_hosts(), vec!["localhost".into(), "127.0.0.1".into()]].concat()
    }

    pub fn annotations(&self) -> BTreeMap<&String, &String> {
        let of_pool = self.config.pool().into_iter().flat_map(|pool| &pool.annotations);
        self.config.cluster.annotations.iter().chain(of_pool).collect()
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        let of_platform =
            self.metadata.labels().into_iter().map(|(key, value)| (key.into(), value));
        of_platform
            .chain([(POOL_LABEL.into(), self.config.pool_name().into())])
            .chain(self.config.pool().into_iter().flat_map(|pool| pool.labels.clone()))
            .collect()
    }

    pub fn values(&self) -> Values {
        let cluster = &self.config.cluster;
        Values::from([
            ("node_name", self.name.to_string()),
            ("pod_range", cluster.pod_range.to_string()),
            ("dns_domain", cluster.dns_domain.to_string()),
            ("dns_service", cluster.dns_service().to_string()),
            ("pause_image", self.images.called("pause").unwrap_or_default().into()),
        ])
    }

    pub fn certificate_lifetime(&self) -> Duration {
        Duration::seconds(self.config.cluster.certificate_lifetime.0.into())
    }

    /// For the agent itself. The key never leaves this process, so it may last as the CAs do.
    pub fn own_identity(&self, ca: Ca, subject: &Subject) -> Result<Identity> {
        self.issue(ca, subject, Key::generate()?, Duration::days(3650))
    }

    pub fn issue(
        &self,
        ca: Ca,
        subject: &Subject,
        key: Key,
        lifetime: Duration,
    ) -> Result<Identity> {
        let (epoch, authority) = match (&self.config.role, ca) {
            (Role::ControlPlane { secrets, .. }, _) => (secrets.created, ca.of(secrets)),
            (Role::Etcd { secrets, .. }, Ca::Etcd) => (secrets.created, &secrets.etcd_ca),
            _ => bail!("this node does not have that CA's key"),
        };
        let validity = epoch.validity(OffsetDateTime::now_utc(), lifetime);
        authority.issue(subject, key, validity)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ca {
    Kubernetes,
    Etcd,
    FrontProxy,
}

impl Ca {
    pub fn files(self) -> Pair {
        Pair::named(match self {
            Self::Kubernetes => "ca",
            Self::Etcd => "etcd/ca",
            Self::FrontProxy => "front-proxy-ca",
        })
    }

    pub fn of(self, secrets: &Secrets) -> &Authority {
        match self {
            Self::Kubernetes => &secrets.ca,
            Self::Etcd => &secrets.etcd_ca,
            Self::FrontProxy => &secrets.front_proxy_ca,
        }
    }
}

/// The paths of a certificate and its key.
#[derive(Clone, Debug)]
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

impl Pair {
    pub fn named(name: &str) -> Self {
        Self { certificate: format!("{PKI}/{name}.crt"), key: format!("{PKI}/{name}.key") }
    }
}
