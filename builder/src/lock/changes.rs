//! What differs between two locks, or any two sets of named things.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use super::Lock;

#[derive(Debug, PartialEq, Serialize)]
pub struct Change {
    pub name: String,
    pub before: Option<String>,
    pub after: Option<String>,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (&self.before, &self.after) {
            (Some(before), Some(after)) => write!(f, "~ {}  {before} → {after}", self.name),
            (Some(before), None) => write!(f, "- {}  {before}", self.name),
            (None, after) => write!(f, "+ {}  {}", self.name, after.as_deref().unwrap_or_default()),
        }
    }
}

pub fn changes(before: &BTreeMap<String, String>, after: &BTreeMap<String, String>) -> Vec<Change> {
    let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    let changed = names.into_iter().filter(|name| before.get(*name) != after.get(*name));
    let change = |name: &String| Change {
        name: name.clone(),
        before: before.get(name).cloned(),
        after: after.get(name).cloned(),
    };
    changed.map(change).collect()
}

impl Lock {
    pub fn changes_to(&self, newer: &Self) -> Vec<Change> {
        changes(&self.summary(), &newer.summary())
    }

    fn summary(&self) -> BTreeMap<String, String> {
        let mut pins = BTreeMap::new();
        pins.extend(self.agent.map(|agent| ("agent".to_owned(), agent.short())));
        for set in &self.debian {
            let within = set.image.as_ref().map(|image| format!(" in {image}")).unwrap_or_default();
            for pin in &set.package {
                let version = format!("{} ({})", pin.version, pin.sha256.short());
                pins.insert(format!("debian {}{within}", pin.name), version);
            }
        }
        for pin in &self.conda {
            let version = format!("{} ({})", pin.version, pin.sha256.short());
            pins.insert(format!("conda {}", pin.request.name()), version);
        }
        pins.extend(self.download.iter().map(|pin| (pin.url.to_string(), pin.sha256.short())));
        for pin in &self.image {
            let platform = format!(" ({} {})", pin.arch.names().debian, pin.manifest.short());
            let digests = pin.top().short() + pin.index.map_or("", |_| &platform);
            pins.insert(format!("image {}", pin.reference), digests);
        }
        pins.extend(self.addon.iter().map(|it| (format!("add-on {}", it.name), it.sha256.short())));
        pins.extend(self.step.iter().map(|pin| (format!("step {}", pin.name), pin.sha256.short())));
        pins
    }
}
