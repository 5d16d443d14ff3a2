//! Kubernetes: how its components are set up, and what the agent asks of its API.

pub mod approval;
pub mod balancer;
pub mod bootstrap;
pub mod containerd;
pub mod control_plane;
mod csr;
pub mod floating;
pub mod nodes;
pub mod objects;
pub mod worker;

use std::time::Duration;

use anyhow::Result;
use kimg_firstboot::config::{API_PORT, Invitation, Secrets};
use kimg_firstboot::kubeconfig::Kubeconfig;
use kimg_firstboot::pki::Subject;
use serde::de::DeserializeOwned;

use crate::api::{Api, Credentials, Objects};
use crate::certificates::KUBELET_CLIENT;
use crate::node::{Ca, Node};
use crate::plan::{Content, Plan};

/// Which API server a client on this node talks to.
#[derive(Clone, Copy)]
pub enum Server {
    /// The node's own, which is never older than its controllers.
    Own,
    Any,
}

impl Server {
    fn url(self, node: &Node) -> String {
        match self {
            Self::Any if !node.is_alone() => format!("https://{}", balancer::ADDRESS),
            _ => format!("https://127.0.0.1:{API_PORT}"),
        }
    }
}

pub fn plan_control_plane(node: &Node, secrets: &Secrets) -> Plan {
    let mut plan = Plan::default();
    control_plane::plan(&mut plan, node, secrets);
    worker::plan_own_certificates(&mut plan, node);
    worker::plan(&mut plan, node);
    plan
}

pub fn plan_worker(node: &Node, invitation: &Invitation) -> Plan {
    let mut plan = Plan::default();
    worker::plan_bootstrap(&mut plan, node, invitation);
    worker::plan(&mut plan, node);
    plan
}

/// The agent's own client. On a worker it has the kubelet's rights, and fails until that has any.
pub fn connect(node: &Node) -> Result<Api> {
    let (server, credentials) = match node.config.role.secrets() {
        Some(_) => {
            let agent = Subject::client("kimg:agent").in_group("system:masters");
            let agent = node.own_identity(Ca::Kubernetes, &agent)?;
            (Server::Own, Credentials::of(&agent))
        }
        None => (Server::Any, Credentials::Pem(fs_err::read_to_string(KUBELET_CLIENT)?)),
    };
    Api::new(server.url(node), node.config.role.ca(), credentials)
}

/// Shows `react` the objects at `path` whenever they change, and again soon if it fails.
pub fn follow<T: DeserializeOwned + PartialEq + Send + 'static>(
    node: &Node,
    path: &str,
    mut react: impl FnMut(&Api, &Objects<T>) -> Result<()>,
) -> ! {
    let mut last_complaint = None;
    loop {
        let outcome = connect(node).and_then(|api| api.watch(path, |objects| react(&api, objects)));
        let complaint = outcome.err().map(|error| format!("{error:#}"));
        if let Some(text) = complaint.as_ref().filter(|_| complaint != last_complaint) {
            eprintln!("following {path}: {text}");
        }
        std::thread::sleep(Duration::from_secs(if complaint == last_complaint { 3 } else { 1 }));
        last_complaint = complaint;
    }
}

pub fn kubeconfig<'a>(node: &Node<'a>, server: Server) -> Kubeconfig<'a> {
    let (cluster, ca) = (node.config.cluster.name.as_str(), node.config.role.ca());
    Kubeconfig { cluster, server: server.url(node), ca }
}

/// Plans a client certificate and a kubeconfig that uses it, and returns the kubeconfig's path.
fn plan_client(
    plan: &mut Plan,
    node: &Node,
    server: Server,
    name: &str,
    subject: Subject,
) -> String {
    let pair = plan.certificate(&format!("{name}-client"), Ca::Kubernetes, subject);
    let text = kubeconfig(node, server).renewing(name, &pair.certificate, &pair.key);
    plan.file(format!("/etc/kubernetes/{name}.conf"), Content::Private(text))
}
