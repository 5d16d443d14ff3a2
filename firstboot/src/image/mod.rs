//! Images as nodes and operators name them, and the file that carries one to a running node.

pub mod delta;
pub mod entry;
pub mod verity;

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use self::verity::Verity;
use crate::config::Version;
use crate::layout::BLOCK;

/// Where the root describes itself.
pub const DESCRIPTION: &str = "/usr/lib/kimg/image.json";

/// Stands for an image's root, kernel, initrd and command line together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ImageId(#[serde(with = "hex")] pub [u8; 6]);

impl ImageId {
    /// The kernel argument whose value is this.
    pub const ARGUMENT: &str = "kimg.image";

    /// Within the ESP.
    pub fn uki_path(self) -> String {
        format!("{UKIS}/{self}.efi")
    }
}

pub const UKIS: &str = "EFI/kimg";

impl fmt::Display for ImageId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for ImageId {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(Self(hex::FromHex::from_hex(text)?))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub name: String,
    pub arch: String,
    /// The recipe's `[versions]`.
    pub versions: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Image {
    pub id: ImageId,
    pub description: Description,
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}@{}", self.description.name, self.id)
    }
}

/// Starts an update file, as a line of JSON that is padded to whole blocks. The root's blocks follow, then the UKI's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Update {
    pub format: String,
    pub version: Version<1>,
    pub image: Image,
    pub verity: Verity,
    /// In bytes: a whole number of blocks.
    pub uki_size: u64,
    #[serde(with = "hex")]
    pub uki_sha256: [u8; 32],
    /// The names of its container images.
    pub baked: Vec<String>,
}

impl Update {
    pub const FORMAT: &str = "kimg-update";

    pub fn blocks(&self) -> u64 {
        self.verity.data_blocks + self.uki_size / BLOCK
    }

    pub fn slot_bytes(&self) -> u64 {
        verity::slot_blocks(self.verity.data_blocks) * BLOCK
    }
}
