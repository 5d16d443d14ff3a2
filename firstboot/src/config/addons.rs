//! What a cluster file says of add-ons, and the Secrets and jobs that it asks for.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{DnsName, Invalid, Settings};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct AddonChoice {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
    pub with: BTreeMap<String, Value>,
    /// Whether it is on, for each cluster that says so. A fleet fills this in.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[cfg_attr(feature = "schema", schemars(skip))]
    pub in_fleet: BTreeMap<DnsName, bool>,
}

/// A certificate, or else a registry's login.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct GeneratedSecret {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<DnsName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authority: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    pub names: Vec<String>,
    pub files: Files,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub registry: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

impl Default for Files {
    fn default() -> Self {
        Self { ca: "ca.crt".into(), certificate: "tls.crt".into(), key: "tls.key".into() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Job {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<DnsName>,
    #[serde(default)]
    pub after: Vec<String>,
    pub image: String,
    #[serde(default)]
    pub command: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<DnsName>,
}

impl Settings {
    pub(super) fn check_secrets(&self) -> Result<(), Invalid> {
        for (name, secret) in &self.secrets {
            let invalid = |cause: &str, hint| {
                Err(Invalid::new(name.as_str(), cause.into(), hint).within(&["secrets"]))
            };
            let has_login =
                |host| self.registries.get(host).is_some_and(|it| it.username.is_some());
            match (&secret.registry, &secret.authority, &secret.subject) {
                (None, Some(_), Some(_)) => {}
                (Some(host), None, None) if has_login(host) => {}
                (Some(_), None, None) => {
                    return invalid("that registry has no login", "give it one under [registries]");
                }
                _ => {
                    return invalid(
                        "this is not one kind of secret",
                        "give `authority` and `subject`, or else `registry`",
                    );
                }
            }
        }
        Ok(())
    }
}
