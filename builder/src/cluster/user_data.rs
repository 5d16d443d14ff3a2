//! User-data as the operator's tools see it.

use std::io::Read;
use std::path::Path;

use anyhow::Result;
use kimg_firstboot::config::user_data::{MAX_UNPACKED, UserData};
use kimg_firstboot::config::{HasName, Settings};
use serde::Deserialize;
use serde_json::{Value, json};
use time::UtcOffset;
use time::format_description::well_known::Rfc3339;

use crate::problem::Problem;

/// A file's bytes, or enough of them to show that it is too large for a node.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs_err::File::open(path)?.take(MAX_UNPACKED as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Errors give a line's number but never show it, since it may be part of a key.
pub fn parse(path: &Path, bytes: &[u8]) -> Result<UserData> {
    UserData::parse(bytes).map_err(|error| {
        let hint = "correct it; `kimg cluster user-data` prints the `kimg:` key again";
        Problem::new(format!("{}: {error:#}", path.display())).hint(hint).into()
    })
}

/// What it means to a node. The CA's fingerprint stands for the secrets.
pub fn meaning(user_data: &UserData) -> Result<Value> {
    let mut meaning = serde_json::to_value(user_data)?;
    if let Some(config) = &user_data.kimg {
        let mut role = json!({ "ca": config.role.ca().fingerprint()? });
        if let Some((found_until, _)) = config.role.towards_etcd() {
            role["found_until"] = found_until.to_offset(UtcOffset::UTC).format(&Rfc3339)?.into();
        }
        meaning["kimg"]["role"] = json!({ config.role.name().as_str(): role });
        if !config.passwords.is_empty() {
            meaning["kimg"]["passwords"] = json!(config.passwords.keys().collect::<Vec<_>>());
        }
    }
    if let Some(config) = &user_data.deposited {
        meaning["deposited"]["passwords"] = json!(config.passwords.keys().collect::<Vec<_>>());
    }
    for key in ["kimg", "deposited"] {
        // It may hold secrets, and its meaning is among the other keys.
        let Some(cluster) = meaning.pointer_mut(&format!("/{key}/cluster")) else { continue };
        *cluster = json!(without_cloud_config(Settings::deserialize(&*cluster)?));
    }
    Ok(meaning)
}

fn without_cloud_config(settings: Settings) -> Settings {
    Settings { cloud_config: None, ..settings.for_pools(|_| false) }
}
