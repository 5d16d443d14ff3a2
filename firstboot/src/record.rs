//! What a node remembers from one boot to the next. All else is derived from it.

use anyhow::{Result, anyhow};
use kimg_firstboot::config::{DnsName, NodeConfig, Version, redact};
use serde::{Deserialize, Serialize};

use crate::etcd::founding::Founding;
use crate::system::{self, PRIVATE};

const PATH: &str = "/var/lib/kimg/node.json";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    pub version: Version<1>,
    pub name: DnsName,
    pub founding: Founding,
    pub config: NodeConfig,
}

impl Record {
    /// A record that cannot be read is an error: the node has a past, and must not act as if blank.
    pub fn load() -> Result<Option<Self>> {
        let record = system::read_if_present(PATH)?.map(|json| serde_json::from_slice(&json));
        record.transpose().map_err(|error| anyhow!("{PATH}: {}", redact(&error.to_string())))
    }

    pub fn save(&self) -> Result<()> {
        system::write_durably(PATH, serde_json::to_vec_pretty(self)?, PRIVATE)
    }
}
