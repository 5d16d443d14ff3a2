//! Which disk has taken each host's keys. The first to ask gets them, and afterwards no other.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kimg_firstboot::config::{DnsName, Version};
use serde::{Deserialize, Serialize};

use crate::atomic;
use crate::digest::Digest;

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Claims {
    version: Version<1>,
    hosts: BTreeMap<DnsName, Claim>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Claim {
    /// Of the secret that the disk was installed with.
    sha256: Digest,
    /// The host's word at that time. A new one frees the claim.
    #[serde(skip_serializing_if = "Option::is_none")]
    wipe: Option<String>,
}

pub struct Ledger(PathBuf);

impl Ledger {
    pub fn beside(cluster_file: &Path) -> Self {
        Self(cluster_file.with_extension("claims"))
    }

    /// Whether the holder of `secret` may have the host's keys. If so, that is on disk by now.
    pub fn grant(&mut self, host: &DnsName, wipe: Option<&str>, secret: &str) -> Result<bool> {
        let mut claims = Claims::default();
        if self.0.try_exists()? {
            let read = serde_json::from_slice(&fs_err::read(&self.0)?);
            claims = read.with_context(|| self.0.display().to_string())?;
        }
        let sha256 = Digest::of(secret);
        match claims.hosts.get(host) {
            Some(claim) if claim.sha256 == sha256 => return Ok(true),
            Some(claim) if wipe.is_none() || wipe == claim.wipe.as_deref() => return Ok(false),
            _ => claims.hosts.insert(host.clone(), Claim { sha256, wipe: wipe.map(String::from) }),
        };
        atomic::write(&self.0, format!("{:#}\n", serde_json::json!(claims)).as_bytes())?;
        Ok(true)
    }
}
