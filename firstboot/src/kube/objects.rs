//! The objects that the agent keeps in the cluster, and those it waits for.

use anyhow::{Context, Result};
use ipnet::Ipv4Net;
use kimg_firstboot::config::NODE_PREFIX;
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::Api;
use crate::plan::Node;
use crate::step::Poll;
use crate::template::{self, Values};

pub fn apply_manifest(api: &Api, name: &str, values: &Values) -> Result<()> {
    let manifest = template::render(&format!("manifests/{name}.yaml"), values)?;
    for document in yaml_serde::Deserializer::from_str(&manifest) {
        api.apply(&Value::deserialize(document).with_context(|| format!("{name}.yaml"))?)?;
    }
    Ok(())
}

/// Registers the founder ahead of its kubelet, and returns its pods' subnet.
///
/// It takes the first subnet rather than wait for the controller manager to hand one out, so the
/// pod network is set up before the kubelet first looks at it.
pub fn register(api: &Api, node: &Node) -> Result<Ipv4Net> {
    let known = api.get(&format!("/api/v1/nodes/{}", node.name))?.unwrap_or_default();
    let subnet = match known["spec"]["podCIDR"].as_str() {
        Some(subnet) => subnet.parse()?,
        None => Ipv4Net::new(node.config.cluster.pod_range.network(), NODE_PREFIX)?,
    };
    // The kubelet sets this only on a Node that it registers itself, and it can never change.
    let provider_id = known["spec"]["providerID"].as_str();
    let provider_id = provider_id.or(node.metadata.instance.provider_id.as_deref());
    api.apply(&json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": { "name": node.name, "labels": { "node-role.kubernetes.io/control-plane": "" } },
        "spec": { "podCIDR": subnet, "podCIDRs": [subnet], "providerID": provider_id },
    }))?;
    Ok(subnet)
}

/// Whether the kubelet has reported in this boot, and if `must_be_ready`, reported Ready.
pub fn node_status(api: &Api, node: &Node, boot_id: &str, must_be_ready: bool) -> Poll<()> {
    let object = match api.get(&format!("/api/v1/nodes/{}", node.name)) {
        Ok(object) => object.unwrap_or_default(),
        Err(error) => return Poll::Pending(format!("the node's status ({error:#})")),
    };
    let status = &object["status"];
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    match conditions.find(|condition| condition["type"] == "Ready") {
        // After a reboot, the object still shows the last boot's status.
        Some(ready) if status["nodeInfo"]["bootID"] == boot_id => {
            if ready["status"] == "True" || !must_be_ready {
                return Poll::Ready(());
            }
            Poll::Pending(format!("the node to be Ready ({})", ready["message"]))
        }
        _ => Poll::Pending("the kubelet to report".into()),
    }
}

/// Whether the controller manager has made what a first pod needs.
pub fn pod_prerequisites(api: &Api) -> Poll<()> {
    for object in ["serviceaccounts/default", "configmaps/kube-root-ca.crt"] {
        if !matches!(api.get(&format!("/api/v1/namespaces/default/{object}")), Ok(Some(_))) {
            return Poll::Pending(format!("the controller manager to create {object}"));
        }
    }
    Poll::Ready(())
}
