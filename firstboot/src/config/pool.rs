//! Pools: what sets some nodes apart from the others.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{CloudConfigText, DnsName, Invalid};

const SPELLING: &str = "use up to 63 letters, digits and `-_.`; a key may start with `DOMAIN/`";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Pool {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// Fields of a KubeletConfiguration.
    pub kubelet: BTreeMap<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cloud_config: Option<CloudConfigText>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Taint {
    pub key: String,
    #[serde(default)]
    pub value: String,
    pub effect: Effect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub enum Effect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

impl Pool {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        let labels = self.labels.iter().map(|(key, value)| ("labels", key, value));
        let taints = self.taints.iter().map(|taint| ("taints", &taint.key, &taint.value));
        let is_pair = |key, value: &str| is_key(key) && (value.is_empty() || is_label_word(value));
        if let Some((field, key, value)) = labels.chain(taints).find(|(_, k, v)| !is_pair(k, v)) {
            let cause = format!("Kubernetes would refuse `{key}={value}`");
            return Err(Invalid::new(field, cause, SPELLING));
        }
        if let Some(key) = self.labels.keys().find(|key| is_reserved(key)) {
            let cause = format!("a kubelet may not give itself the label `{key}`");
            let hint = "use a domain of your own, or node.kubernetes.io";
            return Err(Invalid::new("labels", cause, hint));
        }
        check_annotations(&self.annotations)
    }
}

pub(super) fn check_annotations(annotations: &BTreeMap<String, String>) -> Result<(), Invalid> {
    let Some(key) = annotations.keys().find(|key| !is_key(key)) else { return Ok(()) };
    Err(Invalid::new("annotations", format!("Kubernetes would refuse the key `{key}`"), SPELLING))
}

pub fn is_label_word(text: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_alphanumeric();
    let has_edges = text.starts_with(is_edge) && text.ends_with(is_edge);
    has_edges && text.len() <= 63 && text.chars().all(|c| is_edge(c) || "-_.".contains(c))
}

fn is_key(key: &str) -> bool {
    key.split_once('/').map_or(is_label_word(key), |(domain, name)| {
        DnsName::is_spelled(domain) && is_label_word(name)
    })
}

fn is_reserved(key: &str) -> bool {
    let domain = key.split_once('/').map(|(domain, _)| format!(".{domain}")).unwrap_or_default();
    let is_under = |parents: [&str; 2]| parents.iter().any(|parent| domain.ends_with(parent));
    is_under([".kubernetes.io", ".k8s.io"])
        && !is_under([".node.kubernetes.io", ".kubelet.kubernetes.io"])
        && !["topology.kubernetes.io/region", "topology.kubernetes.io/zone"].contains(&key)
}
