//! What only the operator and the control plane may know.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use time::{Duration, OffsetDateTime};

use super::{JoinToken, Keys, Version};
use crate::pki::{Authority, CLOCK_SKEW, Certificate, Validity};

const PERMIT: Duration = Duration::DAY;

/// Stands at the top of every secrets file.
pub const SECRETS_MARKER: &str = "kimg-cluster-secrets";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    format: String,
    version: Version<1>,
    secrets: Secrets,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Secrets {
    pub created: Epoch,
    pub ca: Authority,
    pub etcd_ca: Authority,
    pub front_proxy_ca: Authority,
    /// Vouches for the agents of control planes and etcd nodes, and for those who may call any agent.
    pub agent_ca: Authority,
    pub keys: Keys,
}

/// All that an etcd node knows of the secrets. It cannot decrypt what it stores.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EtcdSecrets {
    pub created: Epoch,
    pub ca: Certificate,
    pub etcd_ca: Authority,
    pub agent_ca: Authority,
}

/// All that a worker knows of the secrets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Invitation {
    pub ca: Certificate,
    pub agent_ca: Certificate,
    pub join_token: JoinToken,
}

impl Secrets {
    pub fn generate(now: OffsetDateTime) -> Result<Self> {
        let created = now.replace_nanosecond(0)?;
        Ok(Self {
            created: Epoch(created),
            ca: Authority::generate("kubernetes", created)?,
            etcd_ca: Authority::generate("etcd-ca", created)?,
            front_proxy_ca: Authority::generate("front-proxy-ca", created)?,
            agent_ca: Authority::generate("kimg-agents", created)?,
            keys: Keys::generate()?,
        })
    }

    pub fn from_file(text: &str) -> Result<Self> {
        let File { secrets, .. } = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        secrets.check().map(|()| secrets)
    }

    pub fn to_file(&self) -> Result<String> {
        let file = File { format: SECRETS_MARKER.into(), version: Version, secrets: self.clone() };
        Ok(serde_json::to_string_pretty(&file)?)
    }

    pub fn check(&self) -> Result<()> {
        let Keys { encryption, service_account, .. } = &self.keys;
        ensure!(!encryption.is_empty() && !service_account.is_empty(), "a list of keys is empty");
        [&self.ca, &self.etcd_ca, &self.front_proxy_ca, &self.agent_ca]
            .into_iter()
            .try_for_each(Authority::check)
    }

    pub fn for_etcd(&self) -> EtcdSecrets {
        EtcdSecrets {
            created: self.created,
            ca: self.ca.certificate.clone(),
            etcd_ca: self.etcd_ca.clone(),
            agent_ca: self.agent_ca.clone(),
        }
    }
}

/// When a cluster's secrets were made.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Epoch(#[serde(with = "time::serde::rfc3339")] OffsetDateTime);

impl Epoch {
    /// When the permit to found the cluster ends, unless the operator gives another.
    pub fn permit_end(self) -> OffsetDateTime {
        self.0 + PERMIT
    }

    /// `time` is in seconds since 1970.
    pub fn seconds_until(self, time: u64) -> u64 {
        time.saturating_sub(self.0.unix_timestamp().unsigned_abs())
    }

    /// The earliest time that a clock can show and be believed.
    pub fn earliest(self) -> OffsetDateTime {
        self.0 - CLOCK_SKEW
    }

    /// Starts with the CAs, so that a certificate made under a wrong clock survives its correction.
    pub fn validity(self, now: OffsetDateTime, lifetime: Duration) -> Validity {
        self.earliest()..now.max(self.0) + lifetime
    }
}
