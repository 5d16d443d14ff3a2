//! The secrets that can be replaced in a live cluster.

use std::fmt;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use super::JoinToken;
use crate::pki::{Authority, Certificate, Key, random};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Keys {
    /// Counts their changes.
    pub generation: u32,
    pub join_token: JoinToken,
    /// Kept for good, so that one which a restore brings back is ended again.
    pub former_tokens: Vec<FormerToken>,
    /// The first signs, and any of them verifies.
    pub service_account: Vec<Key>,
    /// The first encrypts Secrets at rest, and any of them decrypts.
    pub encryption: Vec<EncryptionKey>,
    /// Generated certificates' authorities follow from this. A fleet's clusters share it.
    pub seed: Seed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FormerToken {
    pub token: JoinToken,
    /// Until then it still lets a worker join.
    #[serde(with = "time::serde::rfc3339")]
    pub until: OffsetDateTime,
    /// Until it is, a worker that missed the rotation may still answer under it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_retired: bool,
}

/// What workers' agents serve under, by one generation of the keys.
#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerAuthorities {
    pub generation: u32,
    pub certificates: Vec<Certificate>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EncryptionKey {
    pub name: String,
    #[serde(with = "hex")]
    pub secret: [u8; 32],
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Seed(#[serde(with = "hex")] [u8; 32]);

impl fmt::Debug for Seed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Seed(hidden)")
    }
}

impl EncryptionKey {
    pub fn generate() -> Self {
        Self { name: hex::encode(random::<4>()), secret: random() }
    }
}

impl fmt::Debug for EncryptionKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "EncryptionKey({})", self.name)
    }
}

impl Keys {
    pub fn generate() -> Result<Self> {
        Ok(Self {
            generation: 1,
            join_token: JoinToken::generate(),
            former_tokens: Vec::new(),
            service_account: vec![Key::generate()?],
            encryption: vec![EncryptionKey::generate()],
            seed: Seed(random()),
        })
    }

    /// The next generation.
    pub fn changed(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut next = Self { generation: self.generation + 1, ..self.clone() };
        change(&mut next);
        next
    }

    /// The newer of the two, able to decrypt whatever either could.
    pub fn joined(self, other: Self) -> Self {
        let (newer, older) =
            if other.generation > self.generation { (other, self) } else { (self, other) };
        let lacking = older.encryption.into_iter().filter(|key| !newer.encryption.contains(key));
        let lacking: Vec<_> = lacking.collect();
        if lacking.is_empty() {
            newer
        } else {
            newer.changed(|keys| keys.encryption.extend(lacking))
        }
    }

    pub fn authority(&self, name: &str) -> Result<Authority> {
        Authority::derived(name, &format!("kimg authority {} {name}", hex::encode(self.seed.0)))
    }

    pub fn worker_authorities(&self) -> Result<WorkerAuthorities> {
        let former = self.former_tokens.iter().filter(|it| !it.is_retired).map(|it| &it.token);
        let each = former.chain([&self.join_token]).map(|it| Ok(it.authority()?.certificate));
        Ok(WorkerAuthorities {
            generation: self.generation,
            certificates: each.collect::<Result<_>>()?,
        })
    }
}
