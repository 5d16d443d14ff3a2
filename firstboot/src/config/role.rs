//! What a node is for, with as much of the secrets as that needs.

use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use super::{EtcdSecrets, Invitation, Secrets};
use crate::pki::Certificate;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Role {
    ControlPlane {
        /// The permit: a blank node may found the cluster only before this time.
        #[serde(with = "time::serde::rfc3339")]
        found_until: OffsetDateTime,
        secrets: Box<Secrets>,
    },
    Etcd {
        #[serde(with = "time::serde::rfc3339")]
        found_until: OffsetDateTime,
        secrets: Box<EtcdSecrets>,
    },
    Worker(Invitation),
}

pub trait HasName {
    fn name(&self) -> RoleName;
}

impl HasName for Role {
    fn name(&self) -> RoleName {
        match self {
            Self::ControlPlane { .. } => RoleName::ControlPlane,
            Self::Etcd { .. } => RoleName::Etcd,
            Self::Worker(_) => RoleName::Worker,
        }
    }
}

impl Role {
    /// With the permit that came with the secrets.
    pub fn control_plane(secrets: Secrets) -> Self {
        RoleName::ControlPlane.with(&secrets, None)
    }

    pub fn worker(secrets: &Secrets) -> Self {
        Self::Worker(Invitation {
            ca: secrets.ca.certificate.clone(),
            agent_ca: secrets.agent_ca.certificate.clone(),
            join_token: secrets.keys.join_token.clone(),
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        match self {
            Self::ControlPlane { secrets, .. } => secrets.check(),
            Self::Etcd { secrets, .. } => secrets.etcd_ca.check().and(secrets.agent_ca.check()),
            Self::Worker(invitation) => {
                invitation.ca.der().and(invitation.agent_ca.der()).map(drop)
            }
        }
    }

    pub fn ca(&self) -> &Certificate {
        match self {
            Self::ControlPlane { secrets, .. } => &secrets.ca.certificate,
            Self::Etcd { secrets, .. } => &secrets.ca,
            Self::Worker(invitation) => &invitation.ca,
        }
    }

    pub fn secrets(&self) -> Option<&Secrets> {
        match self {
            Self::ControlPlane { secrets, .. } => Some(secrets),
            _ => None,
        }
    }

    /// The permit's end, and the keys that it takes to deal with etcd.
    pub fn towards_etcd(&self) -> Option<(OffsetDateTime, EtcdSecrets)> {
        match self {
            Self::ControlPlane { found_until, secrets } => Some((*found_until, secrets.for_etcd())),
            Self::Etcd { found_until, secrets } => Some((*found_until, (**secrets).clone())),
            Self::Worker(_) => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum RoleName {
    ControlPlane,
    Etcd,
    #[default]
    Worker,
}

impl RoleName {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ControlPlane => "control-plane",
            Self::Etcd => "etcd",
            Self::Worker => "worker",
        }
    }

    /// By default, with the permit that came with the secrets.
    pub fn with(self, secrets: &Secrets, found_until: Option<OffsetDateTime>) -> Role {
        let found_until = found_until.unwrap_or(secrets.created.permit_end());
        match self {
            Self::ControlPlane => {
                Role::ControlPlane { found_until, secrets: secrets.clone().into() }
            }
            Self::Etcd => Role::Etcd { found_until, secrets: secrets.for_etcd().into() },
            Self::Worker => Role::worker(secrets),
        }
    }
}

impl FromStr for RoleName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        serde_json::from_value(text.into()).ok().context("choose control-plane, etcd or worker")
    }
}
