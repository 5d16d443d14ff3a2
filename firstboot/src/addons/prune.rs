//! Deletes what an add-on has dropped, unless users' data would go with it.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::install::annotation;
use crate::kube::api::Api;

const HOLDING_DATA: [&str; 4] =
    ["Namespace", "PersistentVolume", "PersistentVolumeClaim", "CustomResourceDefinition"];

pub fn is_allowed(object: &Value) -> bool {
    HOLDING_DATA.iter().all(|kind| object["kind"] != *kind)
        && annotation(object, "kimg/keep").is_null()
        && annotation(object, "helm.sh/resource-policy") != "keep"
}

pub fn unless_precious(api: &Api, path: &str) -> Result<()> {
    ensure!(path.starts_with("/api"), "the ledger has a line that is not a path");
    let Some(live) = api.get(path)? else { return Ok(()) };
    if is_allowed(&live) && !owns_claims(api, &live)? {
        delete(api, path).map(|()| eprintln!("pruned {path}"))
    } else {
        eprintln!("left {path}, which is marked to be kept or owns a volume claim");
        Ok(())
    }
}

pub fn delete(api: &Api, path: &str) -> Result<()> {
    api.delete(&format!("{path}?propagationPolicy=Background"))
}

/// Itself or through a StatefulSet. The garbage collector would delete them after it.
fn owns_claims(api: &Api, object: &Value) -> Result<bool> {
    let scope = object["metadata"]["namespace"].as_str().map(|it| format!("/namespaces/{it}"));
    let owned = |root: &str, plural: &str, owners: &[Value]| -> Result<Vec<Value>> {
        let all = api
            .get(&format!("{root}{}/{plural}", scope.as_deref().unwrap_or_default()))?
            .unwrap_or_default();
        let all = all["items"].as_array().into_iter().flatten().map(|it| &it["metadata"]);
        let is_owned = |it: &&Value| {
            it["ownerReferences"]
                .as_array()
                .into_iter()
                .flatten()
                .any(|owner| owners.contains(&owner["uid"]))
        };
        Ok(all.filter(is_owned).map(|it| it["uid"].clone()).collect())
    };
    let mut owners = vec![object["metadata"]["uid"].clone()];
    owners.extend(owned("/apis/apps/v1", "statefulsets", &owners)?);
    Ok(!owned("/api/v1", "persistentvolumeclaims", &owners)?.is_empty())
}
