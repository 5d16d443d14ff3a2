//! What a node remembers from one boot to the next. All else is derived from it.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use kimg_firstboot::config::{DnsName, NodeConfig, Version, redact};
use kimg_firstboot::standing::{Stage, Standing, Store};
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
    standings: BTreeMap<Store, Standing>,
    pub config: NodeConfig,
}

impl Record {
    pub fn of(node: &Node) -> Self {
        let (name, config) = (node.name.clone(), node.config.clone());
        Self { version: Version, name, standings: BTreeMap::new(), config }
    }

    pub fn standing(store: Store) -> Result<Option<Standing>> {
        Ok(Self::load()?.and_then(|mut record| record.standings.remove(&store)))
    }

    /// Saves where the node stands in one store, unless that is saved already.
    pub fn stand(node: &Node, store: Store, standing: &Standing) -> Result<()> {
        let mut standings = Self::load()?.map(|record| record.standings).unwrap_or_default();
        if standings.insert(store, standing.clone()).as_ref() == Some(standing) {
            return Ok(());
        }
        Self { standings, ..Self::of(node) }.save()
    }

    /// Whether a cluster counts on this name and config, so that metadata may no longer change them.
    pub fn is_settled(&self) -> bool {
        match self.standings.get(&Store::Main) {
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
