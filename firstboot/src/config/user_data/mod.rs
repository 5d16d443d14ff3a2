//! User-data: cloud-config and scripts in cloud-init's wrappings. The key `kimg:` holds the node
//! config.

mod jinja;
mod merge;
mod mime;
mod parts;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::cloud::{CloudConfig, Hidden};
use super::yaml::{Document, text_of};
use super::{NodeConfig, Refusal, redact};
use merge::Rules;
use parts::{Kind, Label, Part, Unpacker};
pub use parts::{MAX_UNPACKED, gunzip, is_user_data};

pub const HEADER: &str = "#cloud-config";

/// EC2's limit, the smallest among the clouds.
pub const MAX_BYTES: usize = 16 << 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct UserData {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kimg: Option<NodeConfig>,
    #[serde(flatten)]
    pub cloud_config: CloudConfig,
    /// Run at every boot, in order: boothooks, then `bootcmd`.
    pub boot_scripts: Vec<Hidden>,
    /// Run once, in order: scripts and `runcmd`, by their file names.
    pub scripts: Vec<Hidden>,
    pub refused: Vec<Refusal>,
}

/// What user-data can draw on that only a booted machine has.
pub trait Surroundings {
    fn include(&mut self, url: &str) -> Result<Vec<u8>>;
    fn variable(&self, path: &[&str]) -> Option<String>;
}

/// Away from a node, an include is empty and a variable is its own name.
struct Nowhere;

impl Surroundings for Nowhere {
    fn include(&mut self, _: &str) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn variable(&self, path: &[&str]) -> Option<String> {
        path.last().map(|name| name.replace('_', "-"))
    }
}

impl UserData {
    /// Reads it as far as can be done away from a node.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Self::resolve(bytes, &[], &mut Nowhere)
    }

    /// Errors give the part, the line and the cause, and quote no secret.
    pub fn resolve(
        user_data: &[u8],
        vendor_data: &[u8],
        surroundings: &mut dyn Surroundings,
    ) -> Result<Self> {
        let mut unpacker = Unpacker::new(surroundings);
        unpacker.unpack(vendor_data, Label::at("vendor-data"))?;
        unpacker.unpack(user_data, Label::default())?;
        let Unpacker { parts, mut refused, .. } = unpacker;
        let of_kind = |kind| parts.iter().filter(move |part| part.kind == kind);

        let (mut merged, mut kimg) = (json!({}), None);
        for part in of_kind(Kind::Config) {
            kimg = part.label.locate(merge_part(&mut merged, part))?.or(kimg);
        }
        let merged = Document::of(merged);
        merged.root().accept(&["kimg", "merge_how", "merge_type"]);
        let (cloud_config, commands) = CloudConfig::read(&merged.root())?;
        refused.extend(merged.refusals()?);

        let boot_scripts = of_kind(Kind::Boothook).map(script).chain(commands.bootcmd).collect();
        let named = of_kind(Kind::Script).map(|part| {
            // cloud-init calls a nameless part `part-001` and so on.
            (part.label.filename.as_deref().unwrap_or("part-"), script(part))
        });
        let mut named: Vec<_> = named.chain(commands.runcmd.map(|it| ("runcmd", it))).collect();
        named.sort_by_key(|(name, _)| *name);
        let scripts = named.into_iter().map(|(_, script)| script).collect();
        Ok(Self { kimg, cloud_config, boot_scripts, scripts, refused })
    }
}

/// Returns the part's node config, which is never merged with another.
fn merge_part(merged: &mut serde_json::Value, part: &Part) -> Result<Option<NodeConfig>> {
    let document = Document::parse(&part.body)?;
    let root = document.root();
    let rules =
        Rules::new(&root.any(&["merge_how", "merge_type"]), part.label.merge_type.as_deref())?;
    // Read alone first, since what is merged has no line numbers.
    CloudConfig::read(&root)?;
    document.refusals()?;
    let config = root.get("kimg").is_given().then(|| node_config(&part.body)).transpose()?;
    rules.merge(merged, document.value);
    Ok(config)
}

fn node_config(cloud_config: &[u8]) -> Result<NodeConfig> {
    #[derive(Deserialize)]
    struct Keys {
        kimg: NodeConfig,
    }
    let Keys { kimg: config } = yaml_serde::from_str(text_of(cloud_config)?)
        .map_err(|error| anyhow!(redact(&error.to_string())))?;
    config.check()?;
    Ok(config)
}

fn script(part: &Part) -> Hidden {
    let body = part.body.trim_ascii_start();
    let body = body.strip_prefix(b"#cloud-boothook").unwrap_or(body).trim_ascii_start();
    let interpreter: &[u8] = if body.starts_with(b"#!") { b"" } else { b"#!/bin/sh\n" };
    Hidden([interpreter, body].concat())
}

pub fn render(config: &NodeConfig) -> Result<String> {
    let text = format!("{HEADER}\n{}", yaml_serde::to_string(&BTreeMap::from([("kimg", config)]))?);
    let size = text.len();
    ensure!(size < MAX_BYTES, "the user-data would take {size} bytes, over the 16 KiB allowed");
    Ok(text)
}

/// Pieces of user-data of any kind, and after them a cloud-config, as one MIME message.
pub fn followed_by(pieces: &[impl AsRef<[u8]>], cloud_config: &str) -> String {
    let part = |piece| {
        format!("--kimg\nContent-Transfer-Encoding: base64\n\n{}\n", BASE64_STANDARD.encode(piece))
    };
    format!(
        "Content-Type: multipart/mixed; boundary=kimg\nMIME-Version: 1.0\n\n{}\
         --kimg\nContent-Type: text/cloud-config\n\n{cloud_config}\n--kimg--\n",
        pieces.iter().map(part).collect::<String>()
    )
}

/// The cloud-configs in `bytes`, as far as they can be unwrapped, valid or not.
pub fn cloud_configs_in(bytes: &[u8]) -> Vec<Vec<u8>> {
    let mut nowhere = Nowhere;
    let mut unpacker = Unpacker::new(&mut nowhere);
    let _damage_hides_only_later_parts = unpacker.unpack(bytes, Label::default());
    let configs = unpacker.parts.into_iter().filter(|part| part.kind == Kind::Config);
    configs.map(|part| part.body).collect()
}
