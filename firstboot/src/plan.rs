//! The files, certificates and command lines that make a machine a node: as data, then on disk.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use kimg_firstboot::config::{Component, DnsName, Invitation, NodeConfig, Secrets};
use kimg_firstboot::pki::{Authority, Identity, Key, Subject};
use time::{Duration, OffsetDateTime};

use crate::metadata::Metadata;
use crate::system::{self, PRIVATE, PUBLIC};
use crate::template::{self, Values};
use crate::{etcd, kube, registry, services};

pub const PKI: &str = "/etc/kubernetes/pki";
const CERTIFICATE_LIFETIME: Duration = Duration::days(365);

/// All that a plan depends on.
pub struct Node<'a> {
    pub name: &'a DnsName,
    pub address: Ipv4Addr,
    pub config: &'a NodeConfig,
    pub pause_image: &'a str,
    pub in_container: bool,
    pub metadata: &'a Metadata,
}

impl Node<'_> {
    /// Whether this is the only control plane, so that elections are a waste of time.
    pub fn is_alone(&self) -> bool {
        self.config.role.secrets().is_some() && self.config.cluster.control_plane.len() == 1
    }

    pub fn own_hosts(&self) -> Vec<String> {
        [self.name.as_str(), &self.address.to_string(), "localhost", "127.0.0.1"]
            .map(String::from)
            .into()
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        let of_platform =
            self.metadata.labels().into_iter().map(|(key, value)| (key.into(), value));
        of_platform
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
            ("pause_image", self.pause_image.into()),
            ("baked_images", registry::ADDRESS.into()),
        ])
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
    fn named(name: &str) -> Self {
        Self { certificate: format!("{PKI}/{name}.crt"), key: format!("{PKI}/{name}.key") }
    }
}

pub enum Content {
    Public(String),
    Private(String),
    /// The image's template of the same path, under `templates/`.
    Template,
}

#[derive(Default)]
pub struct CommandLine {
    flags: BTreeMap<String, String>,
    pub environment: BTreeMap<String, String>,
}

impl CommandLine {
    pub fn flag(&mut self, name: &str, value: impl ToString) -> &mut Self {
        self.flags.insert(name.into(), value.to_string());
        self
    }

    fn invocation(&self) -> services::Invocation {
        let arguments =
            self.flags.iter().map(|(name, value)| format!("--{name}={value}")).collect();
        services::Invocation { arguments, environment: self.environment.clone() }
    }
}

#[derive(Default)]
pub struct Plan {
    files: BTreeMap<String, Content>,
    certificates: Vec<(Pair, Ca, Subject)>,
    commands: BTreeMap<Component, CommandLine>,
}

impl Plan {
    pub fn control_plane(node: &Node, secrets: &Secrets, member: &etcd::Launch) -> Self {
        let mut plan = Self::default();
        etcd::plan(&mut plan, node, member);
        kube::control_plane::plan(&mut plan, node, secrets);
        kube::worker::plan_own_certificates(&mut plan, node);
        plan.finish(node)
    }

    pub fn worker(node: &Node, invitation: &Invitation) -> Self {
        let mut plan = Self::default();
        kube::worker::plan_bootstrap(&mut plan, node, invitation);
        plan.finish(node)
    }

    /// Adds what every node runs, and last the user's flags.
    fn finish(mut self, node: &Node) -> Self {
        kube::worker::plan(&mut self, node);
        for (component, flags) in &node.config.cluster.flags {
            self.command(*component).flags.extend(flags.0.clone());
        }
        self
    }

    /// Adds a file, and returns its path.
    pub fn file(&mut self, path: impl Into<String>, content: Content) -> String {
        let path = path.into();
        self.files.insert(path.clone(), content);
        path
    }

    pub fn certificate(&mut self, name: &str, ca: Ca, subject: Subject) -> Pair {
        let pair = Pair::named(name);
        self.certificates.push((pair.clone(), ca, subject));
        pair
    }

    pub fn command(&mut self, component: Component) -> &mut CommandLine {
        self.commands.entry(component).or_default()
    }

    /// Writes it all. Components that are already running are not disturbed.
    pub fn apply(&self, node: &Node) -> Result<()> {
        let values = node.values();
        for (path, content) in &self.files {
            match content {
                Content::Public(text) => system::write(path, text, PUBLIC)?,
                Content::Private(text) => system::write(path, text, PRIVATE)?,
                Content::Template => {
                    let text = template::render(&format!("templates{path}"), &values)?;
                    system::write(path, text, PUBLIC)?;
                }
            }
        }
        for (pair, ca, subject) in &self.certificates {
            let secrets = node.config.role.secrets().context("a worker signs nothing")?;
            let identity = issue(secrets, *ca, subject, key_at(&pair.key)?)?;
            system::write(&pair.certificate, identity.certificate.pem(), PUBLIC)?;
        }
        for (component, command) in &self.commands {
            services::set_invocation(*component, &command.invocation())?;
        }
        Ok(())
    }
}

pub fn issue(secrets: &Secrets, ca: Ca, subject: &Subject, key: Key) -> Result<Identity> {
    let validity = secrets.validity(OffsetDateTime::now_utc(), CERTIFICATE_LIFETIME);
    ca.of(secrets).issue(subject, key, validity)
}

/// A key is kept if it is whole, so that a running server never reads half of a new pair.
fn key_at(path: &str) -> Result<Key> {
    let pem = system::read_if_present(path)?.and_then(|bytes| String::from_utf8(bytes).ok());
    if let Some(key) = pem.and_then(|pem| Key::try_from(pem).ok()) {
        return Ok(key);
    }
    let key = Key::generate()?;
    system::write(path, key.pem(), PRIVATE)?;
    Ok(key)
}
