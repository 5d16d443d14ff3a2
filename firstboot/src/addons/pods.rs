//! The pod network's pods. One that were replaced on a node with the old image could not start there.

use anyhow::Result;
use kimg_firstboot::addon::State;
use serde::Deserialize;
use serde_json::Value;

use super::Stage;
use crate::api::Api;
use crate::kube::nodes::{self, NodeObject};
use crate::node::Node;

#[derive(Deserialize)]
struct Pod {
    metadata: Value,
    spec: Spec,
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    node_name: Option<String>,
}

#[derive(Deserialize)]
struct Status {
    #[serde(default)]
    conditions: Vec<Value>,
}

impl Pod {
    fn is_ready(&self) -> bool {
        self.metadata["deletionTimestamp"].is_null()
            && self
                .status
                .conditions
                .iter()
                .any(|it| it["type"] == "Ready" && it["status"] == "True")
    }
}

/// Deletes one outdated pod, if none that is new is still starting. `None` if none is left to replace.
pub fn replace_next(api: &Api, node: &Node, set: &Value) -> Result<Option<State>> {
    let (metadata, status) = (&set["metadata"], &set["status"]);
    let is_seen = status["observedGeneration"] == metadata["generation"];
    if !is_seen || status["updatedNumberScheduled"] == status["desiredNumberScheduled"] {
        return Ok(None);
    }
    let path =
        format!("/api/v1/namespaces/{}/pods", metadata["namespace"].as_str().unwrap_or_default());
    let (pods, _) = api.list::<Pod>(&format!("{path}?labelSelector=pod-template-generation"))?;
    let (nodes, _) = api.list::<NodeObject>(nodes::PATH)?;
    let node_of = |pod: &Pod| nodes.get(pod.spec.node_name.as_ref()?);
    let is_its = |pod: &&Pod| pod.metadata["ownerReferences"][0]["uid"] == metadata["uid"];
    let pods: Vec<_> = pods.values().filter(is_its).collect();

    let generation = &metadata["annotations"]["deprecated.daemonset.template.generation"];
    let is_new = |pod: &Pod| pod.metadata["labels"]["pod-template-generation"] == *generation;
    let network = Stage::Network as usize;
    let has_image =
        |it: &NodeObject| it.is_live() && it.addon_set(network) == node.addons.sets[network];
    let due = pods.iter().filter(|pod| !is_new(pod) && node_of(pod).is_some_and(has_image));
    let Some(next) = due.min_by_key(|pod| pod.is_ready()) else { return Ok(None) };

    let is_starting =
        |pod: &&Pod| is_new(pod) && !pod.is_ready() && node_of(pod).is_none_or(NodeObject::is_live);
    let is_whole = status["desiredNumberScheduled"].as_u64() <= Some(pods.len() as u64);
    if !next.is_ready() || is_whole && !pods.iter().any(is_starting) {
        api.delete(&format!("{path}/{}", next.metadata["name"].as_str().unwrap_or_default()))?;
    }
    Ok(Some(State::Waiting("its pods to be replaced".into())))
}
