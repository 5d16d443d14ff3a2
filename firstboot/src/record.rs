//! What a node remembers from one boot to the next. All else is derived from it.

use std::collections::BTreeMap;

use anyhow::Result;
use kimg_firstboot::config::{DnsName, NodeConfig, Store, Version};
use kimg_firstboot::standing::{Stage, Standing};
use serde::{Deserialize, Serialize};

use crate::edition;
use crate::node::Node;
use crate::system::{self, PRIVATE};

const PATH: &str = "/var/lib/kimg/node.json";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    pub version: Version<1>,
    pub name: DnsName,
    /// A worker has none.
    standings: BTreeMap<Store, Standing>,
    /// It was removed from its cluster, and starts nothing until it is reset.
    pub is_retired: bool,
    pub config: NodeConfig,
}

impl Record {
    /// Saves the node's config, unless that is on trial, and what `change` does.
    pub fn update(node: &Node, change: impl FnOnce(&mut Self)) -> Result<()> {
        let _alone = system::hold_off_restart();
        let (saved, name, config) = (Self::load()?, node.name.clone(), node.config.clone());
        let mut record = match saved.clone() {
            Some(saved) if edition::is_on_trial() => saved,
            Some(saved) => Self { name, config, ..saved },
            None => Self {
                version: Version,
                name,
                standings: BTreeMap::new(),
                is_retired: false,
                config,
            },
        };
        change(&mut record);
        if saved.as_ref() == Some(&record) {
            return Ok(());
        }
        system::write_durably(PATH, serde_json::to_vec_pretty(&record)?, PRIVATE)
    }

    pub fn is_retired() -> Result<bool> {
        Ok(Self::load()?.is_some_and(|record| record.is_retired))
    }

    pub fn standing(store: Store) -> Result<Option<Standing>> {
        Ok(Self::load()?.and_then(|mut record| record.standings.remove(&store)))
    }

    /// Saves where the node stands in one store, unless that is saved already.
    pub fn stand(node: &Node, store: Store, standing: &Standing) -> Result<()> {
        Self::update(node, |record| drop(record.standings.insert(store, standing.clone())))
    }

    /// Whether a cluster counts on this name and config, so that metadata may no longer change them.
    pub fn is_settled(&self) -> bool {
        match self.standings.get(&Store::Main) {
            _ if self.is_retired => true,
            Some(Standing::Blank(_)) => false,
            Some(Standing::Pinned(roll, Stage::Founder)) => roll.founders.len() > 1,
            Some(Standing::Pinned(..)) | None => true,
        }
    }

    /// A record that cannot be read is an error: the node has a past, and must not act as if blank.
    pub fn load() -> Result<Option<Self>> {
        system::load(PATH)
    }
}
