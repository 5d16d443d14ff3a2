//! The node config: all that user-data tells a node about its cluster.

pub mod cloud;
mod names;
pub mod network;
mod pool;
mod proxy;
mod refusal;
mod secrets;
mod settings;
mod token;
pub mod user_data;
pub mod yaml;

use std::fmt;

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

pub use names::{DnsName, Endpoint, Host};
pub use pool::Pool;
pub use proxy::Proxy;
pub use refusal::Refusal;
pub use secrets::{Invitation, Secrets};
pub use settings::{API_PORT, Cni, Component, Flags, Invalid, NODE_PREFIX, Settings};
pub use token::JoinToken;

use crate::pki::Certificate;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeConfig {
    pub version: Version<1>,
    /// By default, the pool that has its role's name, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<DnsName>,
    pub cluster: Settings,
    #[serde(with = "yaml_serde::with::singleton_map")]
    pub role: Role,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Role {
    ControlPlane {
        /// The permit: a blank node may found the cluster only before this time.
        #[serde(with = "time::serde::rfc3339")]
        found_until: OffsetDateTime,
        secrets: Box<Secrets>,
    },
    Worker(Invitation),
}

impl NodeConfig {
    pub fn new(cluster: Settings, role: Role) -> Self {
        Self { version: Version, pool: None, cluster, role }
    }

    pub fn check(&self) -> anyhow::Result<()> {
        match &self.role {
            Role::ControlPlane { secrets, .. } => secrets.check(),
            Role::Worker(invitation) => {
                invitation.ca.der().and(invitation.agent_ca.der()).map(drop)
            }
        }
        .context("kimg.role")?;
        if let Err(invalid) = self.cluster.check() {
            bail!("kimg.cluster.{}: {}", invalid.path.join("."), invalid.cause);
        }
        match &self.pool {
            Some(name) if self.pool().is_none() => bail!("the cluster has no pool `{name}`"),
            _ => Ok(()),
        }
    }

    pub fn pool(&self) -> Option<&Pool> {
        let name = self.pool.as_ref().map_or(self.role.name(), DnsName::as_str);
        self.cluster.pools.get(name)
    }
}

impl Role {
    /// With the permit that came with the secrets.
    pub fn control_plane(secrets: Secrets) -> Self {
        Self::ControlPlane { found_until: secrets.permit_end(), secrets: secrets.into() }
    }

    pub fn worker(secrets: &Secrets) -> Self {
        Self::Worker(Invitation {
            ca: secrets.ca.certificate.clone(),
            agent_ca: secrets.agent_ca.certificate.clone(),
            join_token: secrets.join_token.clone(),
        })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::ControlPlane { .. } => "control-plane",
            Self::Worker(_) => "worker",
        }
    }

    pub fn ca(&self) -> &Certificate {
        match self {
            Self::ControlPlane { secrets, .. } => &secrets.ca.certificate,
            Self::Worker(invitation) => &invitation.ca,
        }
    }

    pub fn secrets(&self) -> Option<&Secrets> {
        match self {
            Self::ControlPlane { secrets, .. } => Some(secrets),
            Self::Worker(_) => None,
        }
    }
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
    let looks_like_key = |part: &str| {
        part.len() > 20 && part.contains(char::is_uppercase)
            || JoinToken::try_from(part.to_owned()).is_ok()
    };
    let hide =
        |(index, part)| if index % 2 == 1 && looks_like_key(part) { "(hidden)" } else { part };
    message.split('`').enumerate().map(hide).collect::<Vec<_>>().join("`")
}
