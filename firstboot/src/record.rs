//! What a node remembers from one boot to the next. All else is derived from it.

use anyhow::{Result, anyhow};
use kimg_firstboot::config::{DnsName, NodeConfig, Version, redact};
use kimg_firstboot::standing::{Stage, Standing};
use serde::{Deserialize, Serialize};

use crate::plan::Node;
use crate::system::{self, PRIVATE};

const PATH: &str = "/var/lib/kimg/node.json";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    pub version: Version<1>,
    pub name: DnsName,
    /// A worker has none.
    pub standing: Option<Standing>,
    pub config: NodeConfig,
}

impl Record {
    pub fn of(node: &Node, standing: Option<Standing>) -> Self {
        Self { version: Version, name: node.name.clone(), standing, config: node.config.clone() }
    }

    /// Whether a cluster counts on this name and config, so that metadata may no longer change them.
    pub fn is_settled(&self) -> bool {
        match &self.standing {
            Some(Standing::Blank(_)) => false,
            Some(Standing::Pinned(roll, Stage::Founder)) => roll.0.len() > 1,
            Some(Standing::Pinned(..)) | None => true,
        }
    }

    /// A record that cannot be read is an error: the node has a past, and must not act as if blank.
    pub fn load() -> Result<Option<Self>> {
        let record = system::read_if_present(PATH)?.map(|json| serde_json::from_slice(&json));
        record.transpose().map_err(|error| anyhow!("{PATH}: {}", redact(&error.to_string())))
    }

    pub fn save(&self) -> Result<()> {
        system::write_durably(PATH, serde_json::to_vec_pretty(self)?, PRIVATE)
    }
}
