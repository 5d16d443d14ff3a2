//! Kubernetes: how its components are set up, and what the agent asks of its API.

pub mod api;
pub mod control_plane;
pub mod objects;
pub mod worker;

use kimg_firstboot::kubeconfig::Kubeconfig;
use kimg_firstboot::pki::Subject;

use crate::plan::{Ca, Content, Node, Plan};

/// Where everything on this node reaches the API.
const LOCAL_API: &str = "https://127.0.0.1:6443";

pub fn kubeconfig<'a>(node: &Node<'a>) -> Kubeconfig<'a> {
    let (cluster, ca) = (node.config.cluster.name.as_str(), &node.config.secrets.ca.certificate);
    Kubeconfig { cluster, server: LOCAL_API, ca }
}

/// Plans a client certificate and a kubeconfig that uses it, and returns the kubeconfig's path.
fn plan_client(plan: &mut Plan, node: &Node, name: &str, subject: Subject) -> String {
    let pair = plan.certificate(&format!("{name}-client"), Ca::Kubernetes, subject);
    let text = kubeconfig(node).referring(name, &pair.certificate, &pair.key);
    plan.file(format!("/etc/kubernetes/{name}.conf"), Content::Private(text))
}
