//! What only the operator and the control plane may know.

use std::fmt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use time::{Duration, OffsetDateTime};

use super::{JoinToken, Version};
use crate::pki::{Authority, CLOCK_SKEW, Certificate, Key, Validity, random};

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
    pub join_token: JoinToken,
    pub service_account_key: Key,
    /// The first encrypts Secrets at rest, and any of them decrypts.
    pub encryption_keys: Vec<EncryptionKey>,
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

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EncryptionKey {
    pub name: String,
    #[serde(with = "hex")]
    pub secret: [u8; 32],
}

impl fmt::Debug for EncryptionKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "EncryptionKey({})", self.name)
    }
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
            join_token: JoinToken::generate(),
            service_account_key: Key::generate()?,
            encryption_keys: vec![EncryptionKey { name: "key1".into(), secret: random() }],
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
        ensure!(!self.encryption_keys.is_empty(), "there is no encryption key");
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

    /// The earliest time that a clock can show and be believed.
    pub fn earliest(self) -> OffsetDateTime {
        self.0 - CLOCK_SKEW
    }

    /// Starts with the CAs, so that a certificate made under a wrong clock survives its correction.
    pub fn validity(self, now: OffsetDateTime, lifetime: Duration) -> Validity {
        self.earliest()..now.max(self.0) + lifetime
    }
}
