//! Google Cloud, with the token of the instance's service account.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::{TIMEOUT, is_plain};
use crate::http::{Reply, Url};
use crate::metadata::Metadata;

fn get(metadata: &Metadata, api: &str, usual: &str, path: &str) -> Result<Reply> {
    let token = metadata.ask_service("computeMetadata/v1/instance/service-accounts/default/token");
    let token: Value =
        serde_json::from_str(&token.context("the instance has no service account")?)?;
    let bearer = format!("Bearer {}", token["access_token"].as_str().unwrap_or_default());
    let endpoint = std::env::var(format!("CLOUDSDK_API_ENDPOINT_OVERRIDES_{api}"));
    let url = format!("{}/{path}", endpoint.as_deref().unwrap_or(usual).trim_end_matches('/'));
    Url::parse(&url)?.exchange("GET", &[("Authorization", &bearer)], None, TIMEOUT)
}

pub fn secret(metadata: &Metadata, name: &str) -> Result<String> {
    let path = format!("v1/{name}/versions/latest:access");
    let reply = get(metadata, "SECRETMANAGER", "https://secretmanager.googleapis.com", &path)?;
    let reply: Value = serde_json::from_str(&reply.text()?)?;
    let data = reply["payload"]["data"].as_str().context("the secret is empty")?;
    Ok(String::from_utf8(BASE64_STANDARD.decode(data)?)?)
}

pub fn is_gone(metadata: &Metadata, project: &str, zone: &str, name: &str) -> Result<bool> {
    if !is_plain(&[project, zone, name]) {
        return Ok(false);
    }
    let path = format!("projects/{project}/zones/{zone}/instances/{name}");
    match get(metadata, "COMPUTE", "https://compute.googleapis.com/compute/v1", &path)? {
        Reply::Absent => Ok(true),
        reply => reply.text().map(|_| false),
    }
}
