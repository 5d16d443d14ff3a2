//! The files, certificates and command lines that make a machine a node: as data, then on disk.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use kimg_firstboot::config::{Component, Flags};
use kimg_firstboot::pki::Subject;
use kimg_firstboot::sha256;
use time::Duration;

use crate::certificates::Order;
use crate::node::{Ca, Node, Pair};
use crate::system::{self, PRIVATE, PUBLIC};
use crate::{services, template};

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
        let render = |path: &str| template::render(path, &values);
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
                digest: hex::encode(sha256(inputs)),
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
