//! A bundle is all that a build reads, as one plain tar:
//!
//! - `bundle.json`, the [`Head`];
//! - `files.tar`, with the lock, and the recipes and local files, those built into kimg included;
//! - `downloads/SHA256`, for each thing that the lock pins.

mod read;
mod write;

use std::collections::BTreeMap;

pub use read::Bundle;
use serde::{Deserialize, Serialize};
pub use write::write;

use crate::digest::Digest;

const VERSION: u32 = 1;

const HEAD: &str = "bundle.json";
const FILES: &str = "files.tar";
const DOWNLOADS: &str = "downloads/";
/// Within [`FILES`].
const LOCK: &str = "lock";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Head {
    version: u32,
    /// Covers the code of the kimg that wrote it.
    kimg: String,
    /// The one to build, as a key of `files`.
    recipe: String,
    /// What recipes call each file or folder, and what [`FILES`] does.
    files: BTreeMap<String, String>,
    files_sha256: Digest,
}
