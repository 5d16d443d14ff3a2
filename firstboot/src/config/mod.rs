//! The node config: all that user-data tells a node about its cluster.

pub mod cloud;
mod names;
pub mod network;
mod refusal;
mod secrets;
mod settings;
pub mod user_data;
pub mod yaml;

use std::fmt;

use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

pub use names::{DnsName, Endpoint, Host};
pub use refusal::Refusal;
pub use secrets::Secrets;
pub use settings::{API_PORT, Cni, Component, Flags, Invalid, NODE_PREFIX, Settings};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeConfig {
    pub version: Version<1>,
    pub role: Role,
    /// The permit: a blank node may found the cluster only before this time.
    #[serde(with = "time::serde::rfc3339")]
    pub found_until: OffsetDateTime,
    pub cluster: Settings,
    pub secrets: Secrets,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    ControlPlane,
}

/// The version of a stored format, of which this program reads only `N`.
///
/// As a format's first field it is read first, so a newer file is refused for being newer, and
/// not for some key that came with that version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub struct Version<const N: u32>;

#[derive(Debug)]
pub struct UnknownVersion {
    found: u32,
    known: u32,
}

impl fmt::Display for UnknownVersion {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { found, known } = self;
        write!(f, "format version {found} needs a newer kimg: this one reads version {known}")
    }
}

impl std::error::Error for UnknownVersion {}

impl<const N: u32> TryFrom<u32> for Version<N> {
    type Error = UnknownVersion;

    fn try_from(found: u32) -> Result<Self, UnknownVersion> {
        if found == N { Ok(Self) } else { Err(UnknownVersion { found, known: N }) }
    }
}

impl<const N: u32> From<Version<N>> for u32 {
    fn from(_: Version<N>) -> u32 {
        N
    }
}

/// A parser's message about a file that holds secrets, less whatever of them it may quote.
pub fn redact(message: &str) -> String {
    // Parsers put whole values in double quotes. A key's lines can also turn up as field names.
    let message = match (message.split_once('"'), message.rsplit_once('"')) {
        (Some((before, _)), Some((_, after))) => format!("{before}(hidden){after}"),
        _ => message.to_owned(),
    };
    let looks_like_key = |part: &str| part.len() > 20 && part.contains(char::is_uppercase);
    let hide =
        |(index, part)| if index % 2 == 1 && looks_like_key(part) { "(hidden)" } else { part };
    message.split('`').enumerate().map(hide).collect::<Vec<_>>().join("`")
}
