//! Which disk has taken each host's keys. The first to ask gets them, and afterwards no other.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kimg_firstboot::config::{DnsName, ListedHost, MacAddress, Version};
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
    /// So that a host which is renamed keeps its claim.
    macs: Vec<MacAddress>,
    /// The host's word at that time. A new one frees the claim.
    #[serde(skip_serializing_if = "Option::is_none")]
    wipe: Option<String>,
}

impl Claims {
    fn standing<'a>(
        &'a self,
        name: &'a DnsName,
        host: &'a ListedHost,
    ) -> impl Iterator<Item = &'a Claim> {
        let is_its = move |(holder, claim): &(&DnsName, &Claim)| {
            *holder == name || claim.macs.iter().any(|mac| host.macs.contains(mac))
        };
        self.hosts.iter().filter(is_its).map(|(_, claim)| claim)
    }

    fn is_free(&self, name: &DnsName, host: &ListedHost) -> bool {
        let is_freed =
            |claim: &Claim| host.wipe().is_some() && host.wipe() != claim.wipe.as_deref();
        self.standing(name, host).all(is_freed)
    }
}

pub struct Ledger(PathBuf);

impl Ledger {
    pub fn beside(cluster_file: &Path) -> Self {
        Self(crate::toml_file::companion(cluster_file, "claims"))
    }

    fn read(&self) -> Result<Claims> {
        if !self.0.try_exists()? {
            return Ok(Claims::default());
        }
        serde_json::from_slice(&fs_err::read(&self.0)?)
            .with_context(|| self.0.display().to_string())
    }

    pub fn is_free(&self, name: &DnsName, host: &ListedHost) -> Result<bool> {
        Ok(self.read()?.is_free(name, host))
    }

    /// Why the holder of `secret` may not have the host's keys. If it may, that is on disk by now.
    pub fn refusal(
        &mut self,
        name: &DnsName,
        host: &ListedHost,
        secret: &str,
    ) -> Result<Option<&'static str>> {
        let (mut claims, sha256) = (self.read()?, Digest::of(secret));
        if claims.standing(name, host).any(|claim| claim.sha256 == sha256) {
            return Ok(None);
        }
        if !claims.is_free(name, host) {
            return Ok(Some(
                "refused its keys: another disk has taken them. To install it anew, give its \
                 `install` a new `wipe`, and netboot it",
            ));
        }
        // Its next netboot would overwrite what by then is a live node.
        if host.wipe().is_some_and(|word| !secret.ends_with(&format!(".{}", hex::encode(word)))) {
            return Ok(Some("refused its keys: it was installed before this `wipe`. Netboot it"));
        }
        let (macs, wipe) = (host.macs.clone(), host.wipe().map(String::from));
        claims.hosts.insert(name.clone(), Claim { sha256, macs, wipe });
        atomic::write(&self.0, format!("{:#}\n", serde_json::json!(claims)).as_bytes())?;
        Ok(None)
    }
}
