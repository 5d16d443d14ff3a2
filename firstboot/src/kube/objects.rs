//! The objects that the agent keeps in the cluster, and those it waits for.

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::Family;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::nodes::{self, NodeObject};
use crate::api::Api;
use crate::node::Node;
use crate::step::Poll;

const ACCESS: &str = "/usr/lib/kimg/manifests/access.yaml";

/// The role bindings that nodes and administrators need.
pub fn grant_access(api: &Api) -> Result<()> {
    let text = fs_err::read_to_string(ACCESS)?;
    let mut objects = yaml_serde::Deserializer::from_str(&text).map(Value::deserialize);
    objects.try_for_each(|object| api.apply(&object.context(ACCESS)?).map(drop))
}

/// Registers a control plane ahead of its kubelet, and returns its Node.
///
/// A lone founder takes the first subnet rather than wait for the controller manager to hand one
/// out, so the pod network is set up before the kubelet first looks at it.
pub fn register(api: &Api, node: &Node) -> Result<NodeObject> {
    let (known, _) = api.list::<NodeObject>(nodes::PATH)?;
    let mut labels = node.labels();
    labels.insert(nodes::CONTROL_PLANE_LABEL.into(), String::new());
    let object = |spec| {
        let metadata =
            json!({ "name": node.name, "labels": labels, "annotations": node.annotations() });
        json!({ "apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec })
    };
    if !known.contains_key(node.name.as_str()) {
        let first = node.config.cluster.families().map(Family::first_node_subnet);
        let subnets: Vec<_> = first.filter(|_| node.is_alone() && known.is_empty()).collect();
        // The kubelet sets taints only on a Node that it registers itself.
        let taints = node.config.pool().map(|pool| &pool.taints);
        let spec = json!({ "podCIDR": subnets.first(), "podCIDRs": subnets, "taints": taints });
        let mut new = object(spec);
        // kube-router peers with a new Node at once only if it has an address from the start.
        let internal = |address| json!({ "type": "InternalIP", "address": address });
        new["status"]["addresses"] = node.link.addresses().map(internal).collect();
        api.create(nodes::PATH, &new)?;
    }
    // The same goes for this, which can never change once it is set.
    let provider_id = known.get(node.name.as_str()).and_then(NodeObject::provider_id);
    let provider_id = provider_id.or(node.metadata.instance.provider_id.as_deref());
    let registered = api.apply(&object(json!({ "providerID": provider_id })))?;
    Ok(serde_json::from_value(registered)?)
}

/// For a worker, whose kubelet registers it but cannot give it annotations.
pub fn annotate(api: &Api, node: &Node) -> Result<Poll<()>> {
    let annotations = node.annotations();
    if !annotations.is_empty() {
        if !matches!(api.get(&format!("{}/{}", nodes::PATH, node.name)), Ok(Some(_))) {
            return Ok(Poll::Pending("the kubelet to register".into()));
        }
        let metadata = json!({ "name": node.name, "annotations": annotations });
        api.apply(&json!({ "apiVersion": "v1", "kind": "Node", "metadata": metadata }))?;
    }
    Ok(Poll::Ready(()))
}

/// Whether the kubelet has reported in this boot, and if `must_be_ready`, reported Ready.
pub fn node_status(api: &Api, node: &Node, boot_id: &str, must_be_ready: bool) -> Poll<()> {
    let object = api.get(&format!("{}/{}", nodes::PATH, node.name));
    let object = match object.and_then(|it| Ok(it.map(serde_json::from_value).transpose()?)) {
        Ok(object) => object.unwrap_or_else(NodeObject::default),
        Err(error) => return Poll::Pending(format!("the node's status ({error:#})")),
    };
    // After a reboot, the object still shows the last boot's status.
    match object.readiness().filter(|_| object.boot_id() == boot_id) {
        Some(_) if object.is_ready() || !must_be_ready => Poll::Ready(()),
        Some(ready) => Poll::Pending(format!("the node to be Ready ({})", ready.message)),
        None => Poll::Pending("the kubelet to report".into()),
    }
}

/// The API server stores an unchanged object again if an older key encrypts it. Gives their number.
pub fn rewrite_secrets(api: &Api) -> Result<usize> {
    let (secrets, _) = api.list::<IgnoredAny>("/api/v1/secrets")?;
    for name in secrets.keys() {
        let path = format!("/api/v1/namespaces/{}", name.replacen('/', "/secrets/", 1));
        let (status, reply) = api.relay("PATCH", &path, &json!({}))?;
        ensure!([200, 404].contains(&status), "cannot rewrite {name}: {}", reply["message"]);
    }
    Ok(secrets.len())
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
