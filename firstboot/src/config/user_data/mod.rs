//! User-data: cloud-config and scripts in cloud-init's wrappings. The key `kimg:` holds the node
//! config.

mod jinja;
mod merge;
mod mime;
mod parts;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::cloud::{CloudConfig, Hidden};
use super::yaml::{Document, text_of};
use super::{CloudConfigText, Deposit, HasName, NodeConfig, Refusal, redact};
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
    /// In the place of `kimg`, where the keys are yet to be fetched.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deposited: Option<NodeConfig<Deposit>>,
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
        Self::resolve(bytes, &[], None, &mut Nowhere)
    }

    /// The cloud-config that the `kimg:` key carries, or `newer` in its place, comes before the
    /// user's own. Errors give the part, the line and the cause, and quote no secret.
    pub fn resolve(
        user_data: &[u8],
        vendor_data: &[u8],
        newer: Option<Vec<CloudConfigText>>,
        surroundings: &mut dyn Surroundings,
    ) -> Result<Self> {
        let mut unpacker = Unpacker::new(surroundings);
        unpacker.unpack(vendor_data, Label::at("vendor-data"))?;
        let from_vendor = unpacker.parts.len();
        unpacker.unpack(user_data, Label::default())?;
        let (mut found, given) = (Self::default(), unpacker.parts.len());
        for part in unpacker.parts.iter().filter(|part| part.kind == Kind::Config) {
            part.label.locate(found.take_node_config(&part.body))?;
        }
        let carried = found.kimg.as_ref().map(NodeConfig::cloud_configs);
        let carried = carried.or(found.deposited.as_ref().map(NodeConfig::cloud_configs));
        for text in newer.or(carried).unwrap_or_default() {
            unpacker
                .unpack(text.to_string().as_bytes(), Label::at("the cluster's cloud_config"))?;
        }
        unpacker.parts[from_vendor..].rotate_left(given - from_vendor);
        let Unpacker { parts, mut refused, .. } = unpacker;
        let of_kind = |kind| parts.iter().filter(move |part| part.kind == kind);

        let mut merged = json!({});
        for part in of_kind(Kind::Config) {
            part.label.locate(merge_part(&mut merged, part))?;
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
        Ok(Self { cloud_config, boot_scripts, scripts, refused, ..found })
    }

    /// A node config is never merged with another.
    fn take_node_config(&mut self, part: &[u8]) -> Result<()> {
        let document = Document::parse(part)?;
        let kimg = &document.value["kimg"];
        if !kimg["role"]["deposited"].is_null() {
            (self.kimg, self.deposited) = (None, Some(node_config(part)?));
        } else if !kimg.is_null() {
            (self.kimg, self.deposited) = (Some(node_config(part)?), None);
        }
        self.kimg.iter().try_for_each(NodeConfig::check)
    }
}

fn merge_part(merged: &mut serde_json::Value, part: &Part) -> Result<()> {
    let document = Document::parse(&part.body)?;
    let root = document.root();
    let rules =
        Rules::new(&root.any(&["merge_how", "merge_type"]), part.label.merge_type.as_deref())?;
    // Read alone first, since what is merged has no line numbers.
    CloudConfig::read(&root)?;
    document.refusals()?;
    rules.merge(merged, document.value);
    Ok(())
}

fn node_config<R>(cloud_config: &[u8]) -> Result<NodeConfig<R>>
where
    R: HasName + Serialize + DeserializeOwned,
{
    #[derive(Deserialize)]
    struct Keys<T> {
        kimg: T,
    }
    let Keys::<NodeConfig<R>> { kimg } = yaml_serde::from_str(text_of(cloud_config)?)
        .map_err(|error| anyhow!(redact(&error.to_string())))?;
    kimg.check_settings().map(|()| kimg)
}

fn script(part: &Part) -> Hidden {
    let body = part.body.trim_ascii_start();
    let body = body.strip_prefix(b"#cloud-boothook").unwrap_or(body).trim_ascii_start();
    let interpreter: &[u8] = if body.starts_with(b"#!") { b"" } else { b"#!/bin/sh\n" };
    Hidden([interpreter, body].concat())
}

pub fn render<R: Serialize + DeserializeOwned>(config: &NodeConfig<R>) -> Result<String> {
    Ok(format!("{HEADER}\n{}", yaml_serde::to_string(&BTreeMap::from([("kimg", config)]))?))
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
