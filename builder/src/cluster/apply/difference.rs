//! What differs between two versions of the settings, for an operator to read.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kimg_firstboot::config::Settings;
use kimg_firstboot::config::user_data::{HEADER, UserData};
use serde_json::Value;

fn flatten(path: String, value: &Value, lines: &mut BTreeMap<String, Vec<String>>) {
    match value {
        Value::Object(table) => {
            table.iter().for_each(|(key, it)| flatten(format!("{path}.{key}"), it, lines))
        }
        Value::String(text) if text.contains('\n') => {
            lines.insert(path, text.lines().filter(|it| *it != HEADER).map(String::from).collect());
        }
        Value::Array(items) => {
            drop(lines.insert(path, items.iter().map(Value::to_string).collect()))
        }
        _ => drop(lines.insert(path, vec![value.to_string()])),
    }
}

pub fn lines(old: &Settings, new: &Settings) -> Result<Vec<String>> {
    let [mut before, mut after] = [BTreeMap::new(), BTreeMap::new()];
    flatten(String::new(), &serde_json::to_value(old)?, &mut before);
    flatten(String::new(), &serde_json::to_value(new)?, &mut after);
    let mut lines = Vec::new();
    for path in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
        let [old, new] = [&before, &after].map(|side| side.get(path).map_or(&[][..], |it| it));
        for (sign, own, other) in [('-', old, new), ('+', new, old)] {
            let only_here = own.iter().filter(|line| !other.contains(line));
            lines.extend(only_here.map(|line| format!("{sign} {}: {line}", &path[1..])));
        }
    }
    Ok(lines)
}

/// Why user-data that was made from the old settings would not do for a new node.
pub fn outdates_user_data(old: &Settings, new: &Settings) -> Vec<&'static str> {
    let once_only = |settings: &Settings, pool: &str| {
        let parse = |text: &_| {
            let mut user_data =
                UserData::parse(ToString::to_string(text).as_bytes()).unwrap_or_default();
            user_data.cloud_config.take_live_keys(Default::default());
            user_data
        };
        let mut parts: Vec<_> = settings.cloud_configs(pool).iter().map(parse).collect();
        parts.retain(|it| *it != UserData::default());
        parts
    };
    let mut pools = old.pools.keys().chain(new.pools.keys()).map(String::as_str).chain([""]);
    let reasons = [
        (
            old.control_plane != new.control_plane,
            "it finds the cluster only while a control plane that it lists is left",
        ),
        (old.secrets_in != new.secrets_in, "it names another place for the keys"),
        (
            pools.any(|pool| once_only(old, pool) != once_only(new, pool)),
            "of cloud_config, only users, keys, ntp and ca_certs reach a node in any other way",
        ),
    ];
    reasons.into_iter().filter_map(|(holds, reason)| holds.then_some(reason)).collect()
}
