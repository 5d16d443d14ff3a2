//! Nodes' labels, annotations and taints. A kubelet sets these only as it registers.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use kimg_firstboot::config::{Pool, Settings};
use kimg_firstboot::layout::POOL_LABEL;
use serde_json::{Value, json};

use crate::cluster::drain;
use crate::cluster::session::{PATIENCE, Session};

/// Holds what kimg last put on the Node, so that a later run takes away nothing else.
const RECORD: &str = "kimg/marks";

fn marks(settings: &Settings, pool: &str) -> Pool {
    let Pool { labels, annotations, taints, .. } =
        settings.pools.get(pool).cloned().unwrap_or_default();
    let annotations = settings.annotations.clone().into_iter().chain(annotations).collect();
    Pool { labels, annotations, taints, ..Pool::default() }
}

fn patch(node: &Value, old: &Settings, new: &Settings) -> Option<Value> {
    let metadata = &node["metadata"];
    let pool = metadata["labels"][POOL_LABEL].as_str()?;
    let recorded =
        metadata["annotations"][RECORD].as_str().and_then(|it| serde_json::from_str(it).ok());
    let (before, after) = (recorded.unwrap_or_else(|| marks(old, pool)), marks(new, pool));
    let table = |of: fn(&Pool) -> &BTreeMap<String, String>| -> BTreeMap<_, _> {
        of(&before)
            .keys()
            .chain(of(&after).keys())
            .map(|key| (key.clone(), of(&after).get(key).cloned()))
            .collect()
    };
    let (labels, mut annotations) = (table(|it| &it.labels), table(|it| &it.annotations));
    annotations.insert(RECORD.into(), Some(json!(after).to_string()));
    let is_ours = |taint: &&Value| {
        before
            .taints
            .iter()
            .chain(&after.taints)
            .any(|it| taint["key"] == it.key && taint["effect"] == json!(it.effect))
    };
    let others =
        node["spec"]["taints"].as_array().into_iter().flatten().filter(|taint| !is_ours(taint));
    let taints: Vec<_> = others.cloned().chain(after.taints.iter().map(|it| json!(it))).collect();
    let metadata = json!({ "resourceVersion": metadata["resourceVersion"], "labels": labels, "annotations": annotations });
    (before != after).then(|| json!({ "metadata": metadata, "spec": { "taints": taints } }))
}

pub fn update_all(session: &Session, old: &Settings, new: &Settings) -> Result<()> {
    session.wait("the Nodes", PATIENCE, || {
        let mut awaited = Ok(());
        for node in drain::nodes(session)? {
            let (name, Some(patch)) = (drain::name_of(&node), patch(&node, old, new)) else {
                continue;
            };
            match session.api("PATCH", &drain::path_of(name), patch)? {
                (200 | 404, _) => {}
                (409, _) => awaited = Err(format!("others to stop changing {name}")),
                (_, refusal) => bail!("cannot label {name}: {}", refusal["message"]),
            }
        }
        Ok(awaited)
    })
}
