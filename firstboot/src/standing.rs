//! Where a node stands towards etcd. It keeps this on disk, and tells its peers.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::config::{DnsName, Host};
use crate::sha256;

/// Tells one life of a disk from the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Nonce(#[serde(with = "hex")] pub [u8; 16]);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Founder {
    /// Its entry in `etcd` or `control_plane`.
    pub seat: Host,
    pub name: DnsName,
    pub nonce: Nonce,
}

/// The founders of one cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Roll {
    pub founders: Vec<Founder>,
    /// Zero at first. A restore makes a roll with its time here, to which all earlier ones give way.
    pub generation: u64,
}

impl Roll {
    pub fn first(founders: Vec<Founder>) -> Self {
        Self { founders, generation: 0 }
    }

    /// The founding's id, and etcd's cluster token.
    pub fn id(&self) -> String {
        let nonces: Vec<u8> = self.nonces().flat_map(|nonce| nonce.0).collect();
        hex::encode(&sha256(nonces)[..16])
    }

    pub fn nonces(&self) -> impl Iterator<Item = Nonce> {
        self.founders.iter().map(|founder| founder.nonce)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Standing {
    Blank(Candidate),
    /// It belongs to the cluster that this roll founded, and will never take part in another.
    Pinned(Roll, Stage),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Candidate {
    pub nonce: Nonce,
    pub promise: Option<Roll>,
    /// The nonces that an earlier promise had and a later one dropped.
    pub superseded: BTreeSet<Nonce>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Stage {
    /// It is on the roll, and has not yet seen etcd answer.
    Founder,
    /// It has no member in etcd.
    Outside,
    /// It was added to the members at these seats, its own among them.
    Learner(Vec<Host>),
    Voter,
}

impl Standing {
    pub fn blank(nonce: Nonce) -> Self {
        Self::Blank(Candidate { nonce, promise: None, superseded: BTreeSet::new() })
    }

    pub fn roll(&self) -> Option<&Roll> {
        match self {
            Self::Blank(_) => None,
            Self::Pinned(roll, _) => Some(roll),
        }
    }

    /// Whether it has a member in etcd, as far as it knows.
    pub fn is_member(&self) -> bool {
        !matches!(self, Self::Blank(_) | Self::Pinned(_, Stage::Outside))
    }

    pub fn word(&self) -> &'static str {
        match self {
            Self::Blank(_) => "blank",
            Self::Pinned(_, Stage::Founder) => "founder",
            Self::Pinned(_, Stage::Outside) => "outside",
            Self::Pinned(_, Stage::Learner(_)) => "learner",
            Self::Pinned(_, Stage::Voter) => "voter",
        }
    }
}
