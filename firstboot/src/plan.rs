//! The files, certificates and command lines that make a machine a node: as data, then on disk.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use kimg_firstboot::addon::Index;
use kimg_firstboot::config::{
    Cni, Component, DnsName, Flags, Invitation, NodeConfig, Role, Secrets,
};
use kimg_firstboot::layout::POOL_LABEL;
use kimg_firstboot::pki::{Authority, Identity, Key, Subject};
use time::{Duration, OffsetDateTime};

use crate::certificates::Order;
use crate::host::Link;
use crate::metadata::Metadata;
use crate::registry::BakedImages;
use crate::system::{self, PRIVATE, PUBLIC};
use crate::template::{self, Values};
use crate::{host, kube, services};

pub const PKI: &str = "/etc/kubernetes/pki";

/// All that a plan depends on.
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
    fn named(name: &str) -> Self {
        Self { certificate: format!("{PKI}/{name}.crt"), key: format!("{PKI}/{name}.key") }
    }
}

pub enum Content {
    Public(String),
    Private(String),
    /// The image's template of the same path, under `templates/`.
    Template,
    /// The same, followed by this text.
    PrivateTemplate(String),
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

    /// The user's flags replace those of the same name.
    pub fn arguments(&self, users: Option<&Flags>) -> Vec<String> {
        let users = users.into_iter().flat_map(|flags| &flags.0);
        let flags: BTreeMap<_, _> = self.flags.iter().chain(users).collect();
        flags.iter().map(|(name, value)| format!("--{name}={value}")).collect()
    }
}

#[derive(Default)]
pub struct Plan {
    files: BTreeMap<String, Content>,
    certificates: Vec<Order>,
    commands: BTreeMap<Component, CommandLine>,
}

impl Plan {
    pub fn control_plane(node: &Node, secrets: &Secrets) -> Self {
        let mut plan = Self::default();
        kube::control_plane::plan(&mut plan, node, secrets);
        kube::worker::plan_own_certificates(&mut plan, node);
        kube::worker::plan(&mut plan, node);
        plan
    }

    pub fn worker(node: &Node, invitation: &Invitation) -> Self {
        let mut plan = Self::default();
        kube::worker::plan_bootstrap(&mut plan, node, invitation);
        kube::worker::plan(&mut plan, node);
        plan
    }

    /// Adds a file, and returns its path.
    pub fn file(&mut self, path: impl Into<String>, content: Content) -> String {
        let path = path.into();
        self.files.insert(path.clone(), content);
        path
    }

    pub fn certificate(&mut self, name: &str, ca: Ca, subject: Subject) -> Pair {
        self.lasting_certificate(name, ca, subject, Duration::ZERO)
    }

    pub fn lasting_certificate(
        &mut self,
        name: &str,
        ca: Ca,
        subject: Subject,
        least_lifetime: Duration,
    ) -> Pair {
        let pair = Pair::named(name);
        self.certificates.push(Order { pair: pair.clone(), ca, subject, least_lifetime });
        pair
    }

    pub fn command(&mut self, component: Component) -> &mut CommandLine {
        self.commands.entry(component).or_default()
    }

    /// Writes it all. A component that runs is restarted only if what it read has changed.
    pub fn apply(&self, node: &Node) -> Result<()> {
        let values = node.values();
        let render = |path| template::render(&format!("templates{path}"), &values);
        let mut texts = Vec::new();
        for (path, content) in &self.files {
            let (text, mode) = match content {
                Content::Public(text) => (text.clone(), PUBLIC),
                Content::Private(text) => (text.clone(), PRIVATE),
                Content::Template => (render(path)?, PUBLIC),
                Content::PrivateTemplate(end) => (render(path)? + end, PRIVATE),
            };
            system::write(path, &text, mode)?;
            texts.push((path, text));
        }
        self.certificates.iter().try_for_each(|order| order.fill(node))?;
        for (component, command) in &self.commands {
            let arguments = command.arguments(node.config.cluster.flags.get(component));
            let inputs = inputs(&arguments, &texts) + &serde_json::to_string(&command.environment)?;
            let invocation = services::Invocation {
                program: component.program(),
                arguments,
                environment: command.environment.clone(),
                digest: hex::encode(host::digest(&inputs)),
            };
            services::set_invocation(*component, &invocation)?;
        }
        Ok(())
    }
}

/// The arguments, and the files that they lead to. etcd reads its `initial` ones only once.
fn inputs(arguments: &[String], files: &[(&String, String)]) -> String {
    let mut inputs = String::new();
    for argument in arguments.iter().filter(|it| !it.starts_with("--initial-cluster")) {
        let place = argument.split_once("=/").map(|(_, path)| Path::new("/").join(path));
        let is_named =
            |path: &String| place.as_ref().is_some_and(|it| Path::new(path).starts_with(it));
        let named = files.iter().filter(|(path, _)| is_named(path)).map(|(_, text)| text);
        inputs.extend([argument].into_iter().chain(named).flat_map(|text| [text, "\0"]));
    }
    inputs
}
