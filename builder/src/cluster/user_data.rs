//! User-data as the operator's tools see it.

use std::path::Path;

use anyhow::Result;
use kimg_firstboot::config::user_data::UserData;
pub use kimg_firstboot::config::user_data::is_cloud_config;
use serde_json::{Value, json};

use crate::problem::Problem;
use crate::toml_file;

/// Errors give a line's number but never show it, since it may be part of a key.
pub fn read(path: &Path) -> Result<UserData> {
    UserData::parse(toml_file::read(path)?.text.as_bytes()).map_err(|error| {
        let hint = "correct it, or print it again with `kimg cluster user-data`";
        Problem::new(format!("{}: {error:#}", path.display())).hint(hint).into()
    })
}

/// What it means to a node. The CA's fingerprint stands for the secrets.
pub fn meaning(user_data: &UserData) -> Result<Value> {
    let mut meaning = serde_json::to_value(user_data)?;
    if let Some(config) = &user_data.kimg {
        meaning["kimg"]["secrets"] = json!({ "ca": config.secrets.ca.certificate.fingerprint()? });
    }
    meaning["ignored"] = json!(user_data.ignored);
    Ok(meaning)
}
