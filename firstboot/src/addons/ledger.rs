//! The ConfigMap that says which image's add-ons the cluster has, and what they are made of.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Value, json};

use super::Stage;
use crate::api::{Api, Objects};
use crate::kube::nodes::{self, NodeObject};
use crate::node::Node;

const CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";
const NAME: &str = "kimg-addons";

pub struct Ledger<'a> {
    api: &'a Api,
    stage: Stage,
    data: Value,
}

impl<'a> Ledger<'a> {
    pub fn read(api: &'a Api, stage: Stage) -> Result<Self> {
        let found = api.get(&format!("{CONFIG_MAPS}/{NAME}"))?;
        if found.is_none() {
            api.create(CONFIG_MAPS, &json!({ "metadata": { "name": NAME } }))?;
        }
        Ok(Self { api, stage, data: found.unwrap_or_default()["data"].take() })
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.data[key].as_str()
    }

    pub fn set(&self, key: &str, value: Option<&str>) -> Result<()> {
        if self.get(key) != value {
            self.api.write(
                "PATCH",
                &format!("{CONFIG_MAPS}/{NAME}"),
                &json!({ "data": { key: value } }),
            )?;
        }
        Ok(())
    }

    fn prefix(&self) -> &'static str {
        ["network", "rest"][self.stage as usize]
    }

    /// Of the newest settings that it was seen to under.
    pub fn revision(&self) -> u32 {
        self.get("revision").and_then(|it| it.parse().ok()).unwrap_or_default()
    }

    /// Makes this image's set the cluster's. Gives the nodes that stand in the way, if any do.
    pub fn take_over(&self, node: &Node) -> Result<Vec<String>> {
        let (key, own) = (format!("{}-set", self.prefix()), &node.addons.sets[self.stage as usize]);
        if let Some(current) = self.get(&key).filter(|current| current != own) {
            let holders = holders(&self.api.list(nodes::PATH)?.0, self.stage, current, own);
            if !holders.is_empty() {
                return Ok(holders);
            }
        }
        self.set(&key, Some(own))?;
        if crate::edition::is_on_trial() {
            return Ok(Vec::new());
        }
        self.set("revision", Some(&node.config.cluster.revision.to_string())).map(|()| Vec::new())
    }

    /// Each add-on of the stage that was applied, with the paths of its objects.
    pub fn inventory(&self) -> impl Iterator<Item = (&str, BTreeSet<String>)> {
        self.data.as_object().into_iter().flatten().filter_map(|(key, paths)| {
            let name = key.strip_prefix(self.prefix())?.strip_prefix('.')?;
            Some((name, paths.as_str()?.lines().map(String::from).collect()))
        })
    }

    /// What the other stage's add-ons are made of.
    pub fn others_paths(&self) -> impl Iterator<Item = &str> {
        let other = ["rest.", "network."][self.stage as usize];
        let entries = self
            .data
            .as_object()
            .into_iter()
            .flatten()
            .filter(move |(key, _)| key.starts_with(other));
        entries.flat_map(|(_, paths)| paths.as_str().unwrap_or_default().lines())
    }

    pub fn record(&self, addon: &str, paths: &BTreeSet<String>) -> Result<()> {
        let text: String = paths.iter().flat_map(|path| [path, "\n"]).collect();
        self.set(&format!("{}.{addon}", self.prefix()), Some(&*text).filter(|it| !it.is_empty()))
    }
}

/// Images have no order, so no control plane can tell by itself that its own is the newer.
fn holders(nodes: &Objects<NodeObject>, stage: Stage, current: &str, own: &str) -> Vec<String> {
    let holds = |node: &NodeObject| match node.addon_set(stage as usize) {
        set if node.is_control_plane() => set != own,
        set => stage == Stage::Rest && node.is_live() && set == current,
    };
    nodes.iter().filter(|(_, node)| holds(node)).map(|(name, _)| name.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_takes_over_once_every_control_plane_and_no_live_worker_has_the_old() {
        let held = |stage, nodes: &[(&str, &str, &str)]| {
            let object = |&(name, set, ready): &(&str, &str, &str)| {
                let label = if name.starts_with("cp") { nodes::CONTROL_PLANE_LABEL } else { "a" };
                let metadata = json!({ "labels": { label: "" }, "annotations": { "kimg/addons": format!("{set} {set}") } });
                let status = json!({ "conditions": [{ "type": "Ready", "status": ready }] });
                (
                    name.into(),
                    serde_json::from_value(json!({ "metadata": metadata, "status": status }))
                        .unwrap(),
                )
            };
            holders(&nodes.iter().map(object).collect(), stage, "old", "own").join(" ")
        };
        let workers = [
            ("cp1", "own", "True"),
            ("w1", "old", "True"),
            ("w2", "old", "Unknown"),
            ("w3", "gpu", "True"),
        ];
        assert_eq!([held(Stage::Network, &workers), held(Stage::Rest, &workers)], ["", "w1"]);
        assert_eq!(
            held(Stage::Network, &[("cp1", "own", "True"), ("cp2", "old", "Unknown")]),
            "cp2"
        );
    }
}
