//! The files, certificates and command lines that make a machine a node: as data, then on disk.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::Result;
use kimg_firstboot::config::{Component, DnsName, NodeConfig, Secrets};
use kimg_firstboot::pki::{Authority, Identity, Key, Subject};
use time::{Duration, OffsetDateTime};

use crate::etcd::founding::Founding;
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
    pub founding: Founding,
    pub pause_image: &'a str,
    pub in_container: bool,
    pub metadata: &'a Metadata,
}

impl Node<'_> {
    /// Whether this is the only control plane, so that elections are a waste of time.
    pub fn is_alone(&self) -> bool {
        self.config.cluster.control_plane.len() == 1
    }

    pub fn own_hosts(&self) -> Vec<String> {
        [self.name.as_str(), &self.address.to_string(), "localhost", "127.0.0.1"]
            .map(String::from)
            .into()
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

    /// A certificate for the agent's own use or an administrator's, under a key that is never reused.
    pub fn identity(&self, subject: &Subject) -> Result<Identity> {
        issue(&self.config.secrets, Ca::Kubernetes, subject, Key::generate()?)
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
pub struct CommandLine(BTreeMap<String, String>);

impl CommandLine {
    pub fn flag(&mut self, name: &str, value: impl ToString) -> &mut Self {
        self.0.insert(name.into(), value.to_string());
        self
    }

    fn arguments(&self) -> Vec<String> {
        self.0.iter().map(|(name, value)| format!("--{name}={value}")).collect()
    }
}

#[derive(Default)]
pub struct Plan {
    files: BTreeMap<String, Content>,
    certificates: Vec<(Pair, Ca, Subject)>,
    commands: BTreeMap<Component, CommandLine>,
}

impl Plan {
    pub fn new(node: &Node) -> Self {
        let mut plan = Self::default();
        etcd::plan(&mut plan, node);
        kube::control_plane::plan(&mut plan, node);
        kube::worker::plan(&mut plan, node);
        for (component, flags) in &node.config.cluster.flags {
            plan.command(*component).0.extend(flags.0.clone());
        }
        plan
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
            let identity = issue(&node.config.secrets, *ca, subject, key_at(&pair.key)?)?;
            system::write(&pair.certificate, identity.certificate.pem(), PUBLIC)?;
        }
        for (component, command) in &self.commands {
            services::set_arguments(*component, &command.arguments())?;
        }
        Ok(())
    }
}

fn issue(secrets: &Secrets, ca: Ca, subject: &Subject, key: Key) -> Result<Identity> {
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
