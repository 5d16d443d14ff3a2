//! Deletes what an add-on has dropped, unless users' data would go with it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use kimg_firstboot::addon::State;
use serde_json::Value;

use super::choose::Chosen;
use super::discovery::identity;
use super::install::{Installer, annotation};
use crate::api::Api;

const HOLDING_DATA: [&str; 4] =
    ["Namespace", "PersistentVolume", "PersistentVolumeClaim", "CustomResourceDefinition"];

impl Installer<'_> {
    /// Gives the add-ons whose pruning has failed.
    pub fn prune(&self, chosen: &[Chosen]) -> Vec<(String, State)> {
        let wanted = self.whole.values().flat_map(BTreeMap::keys).map(String::as_str);
        let mut spared: BTreeSet<_> =
            wanted.chain(self.ledger.others_paths()).map(identity).collect();
        let is_unfinished = |name: &str| {
            !self.whole.contains_key(name) && chosen.iter().any(|it| it.addon.name == name)
        };
        let (unfinished, finished): (Vec<_>, Vec<_>) =
            self.ledger.inventory().partition(|(name, _)| is_unfinished(name));
        spared.extend(unfinished.iter().flat_map(|(_, paths)| paths).map(|path| identity(path)));
        // An object may have moved to an add-on that is not in place yet.
        let claimants = chosen.iter().filter(|it| is_unfinished(&it.addon.name));
        let claimed: Vec<_> = claimants.map(|it| it.objects(self.api, self.node)).collect();
        let may_be_claimed = |path: &&String| {
            let is_it =
                |object: &Value| object["metadata"]["name"].as_str() == path.rsplit('/').next();
            claimed.iter().any(|objects| objects.as_ref().map_or(true, |it| it.iter().any(is_it)))
        };
        let prune = |name: &str, paths: &BTreeSet<String>| {
            let dropped = paths.iter().filter(|path| !spared.contains(&identity(path)));
            let (held, due): (Vec<_>, Vec<_>) = dropped.partition(may_be_claimed);
            // Backwards, so that Services outlast the objects that their webhooks judge.
            due.iter().rev().try_for_each(|path| unless_precious(self.api, path))?;
            let own = self.whole.get(name).into_iter().flatten();
            let own = own.filter(|(_, is_prunable)| **is_prunable).map(|(path, _)| path);
            self.ledger.record(name, &own.chain(held).cloned().collect())
        };
        let failures =
            finished.iter().filter_map(|(name, paths)| Some((name, prune(name, paths).err()?)));
        failures
            .map(|(name, error)| (name.to_string(), State::Failed(format!("{error:#}"))))
            .collect()
    }
}

pub fn is_allowed(object: &Value) -> bool {
    HOLDING_DATA.iter().all(|kind| object["kind"] != *kind)
        && annotation(object, "kimg/keep").is_null()
        && annotation(object, "helm.sh/resource-policy") != "keep"
}

fn unless_precious(api: &Api, path: &str) -> Result<()> {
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
