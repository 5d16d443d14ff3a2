//! What can change in a node's config while it runs.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::{Bucket, JoinToken, Keys, NodeConfig, Password, Role, RoleName, Settings};
use crate::sha256;

/// The Secret in `kube-system` from which workers take the cluster's current edition.
pub const PUBLISHED_EDITION: &str = "kimg-edition";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edition {
    pub settings: Settings,
    pub passwords: BTreeMap<String, Password>,
    /// A node that is given neither of these keeps its own.
    pub keys: Option<Keys>,
    pub join_token: Option<JoinToken>,
}

fn digest_of(json: serde_json::Result<Vec<u8>>) -> String {
    hex::encode(&sha256(json.expect("an edition is JSON"))[..16])
}

impl Edition {
    /// As much of it as a node of that role may know, with the cloud-config of these pools.
    pub fn for_role(&self, role: RoleName, is_its_pool: impl Fn(&str) -> bool) -> Self {
        let is_trusted = role == RoleName::ControlPlane;
        let mut passwords = self.passwords.clone();
        passwords
            .retain(|name, _| is_trusted || role == RoleName::Worker && name != Bucket::PASSWORD);
        let token = self.keys.as_ref().map(|keys| keys.join_token.clone());
        Self {
            settings: self.settings.for_pools(|pool| is_trusted || is_its_pool(pool)),
            passwords,
            keys: self.keys.clone().filter(|_| is_trusted),
            join_token: token.filter(|_| role == RoleName::Worker),
        }
    }

    /// Of its settings, and of its keys or token.
    pub fn digests(&self) -> [String; 2] {
        [
            digest_of(serde_json::to_vec(&(&self.settings, &self.passwords))),
            digest_of(serde_json::to_vec(&(&self.keys, &self.join_token))),
        ]
    }

    pub fn digest(&self) -> String {
        self.digests().concat()
    }

    /// This one with whatever of `other` is newer, if anything is.
    pub fn caught_up_with(&self, other: &Self) -> Option<Self> {
        let has_newer_settings = other.settings.revision > self.settings.revision
            && self.settings.check_change(&other.settings).is_ok();
        let generations = self.keys.iter().zip(&other.keys);
        let newer_keys = generations.filter(|(own, theirs)| theirs.generation > own.generation);
        let keys = newer_keys.map(|(_, theirs)| theirs.clone()).next();
        let base = if has_newer_settings { other } else { self };
        (has_newer_settings || keys.is_some()).then(|| Self {
            keys: keys.or(self.keys.clone()),
            join_token: None,
            ..base.clone()
        })
    }
}

impl NodeConfig {
    pub fn edition(&self) -> Edition {
        Edition {
            settings: self.cluster.clone(),
            passwords: self.passwords.clone(),
            keys: self.role.secrets().map(|secrets| secrets.keys.clone()),
            join_token: match &self.role {
                Role::Worker(invitation) => Some(invitation.join_token.clone()),
                _ => None,
            },
        }
    }

    pub fn adopting(&self, edition: &Edition) -> Result<Self> {
        self.cluster.check_change(&edition.settings)?;
        let cni = self.cluster.cni.or(edition.settings.cni);
        let cluster = Settings { cni, ..edition.settings.clone() };
        let mut config = Self { cluster, passwords: edition.passwords.clone(), ..self.clone() };
        match (&mut config.role, &edition.keys, &edition.join_token) {
            (Role::ControlPlane { secrets, .. }, Some(keys), _) => secrets.keys = keys.clone(),
            (Role::Worker(invitation), _, Some(token)) => invitation.join_token = token.clone(),
            _ => {}
        }
        config.check().map(|()| config)
    }
}

impl Settings {
    /// Refuses what pods, Services or etcd's data already depend on.
    pub fn check_change(&self, new: &Self) -> Result<()> {
        let changes = [
            ("name", self.name != new.name),
            ("pod_range", self.pod_range != new.pod_range),
            ("service_range", self.service_range != new.service_range),
            ("ipv6", self.ipv6 != new.ipv6),
            ("dns_domain", self.dns_domain != new.dns_domain),
            ("cni", self.cni.zip(new.cni).is_some_and(|(old, new)| old != new)),
            ("events_etcd", self.events_etcd != new.events_etcd),
            ("whether there are `etcd` nodes", self.etcd.is_empty() != new.etcd.is_empty()),
        ];
        match changes.into_iter().find(|(_, is_changed)| *is_changed) {
            Some((what, _)) => bail!("{what} cannot change in a cluster that runs"),
            None => Ok(()),
        }
    }
}
