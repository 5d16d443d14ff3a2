//! Secrets that a cloud keeps, so that user-data need only name them.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use super::names::stored_as_text;
use super::{HasName, NodeConfig, Role, RoleName, Secrets};

stored_as_text!(SecretName);

/// A secret that holds a cluster's secrets file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String", into = "String")]
pub enum SecretName {
    Aws { region: String, arn: String },
    Google(String),
}

impl FromStr for SecretName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim();
        let is_word = |word: &str| {
            !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        let [colons, slashes] = [':', '/'].map(|it| name.split(it).collect::<Vec<_>>());
        Ok(match (&colons[..], &slashes[..]) {
            (["arn", _, "secretsmanager", region, _, "secret", _], _) if is_word(region) => {
                Self::Aws { region: (*region).into(), arn: name.into() }
            }
            (_, ["projects", project, "secrets", secret])
                if is_word(project) && is_word(secret) =>
            {
                Self::Google(name.into())
            }
            _ => bail!("name a secret by its ARN, or like projects/PROJECT/secrets/NAME"),
        })
    }
}

impl fmt::Display for SecretName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Self::Aws { arn: name, .. } | Self::Google(name)) = self;
        f.write_str(name)
    }
}

/// Takes the place of a [`Role`] in user-data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Deposit {
    Deposited {
        role: RoleName,
        #[serde(with = "time::serde::rfc3339")]
        found_until: OffsetDateTime,
        /// The fingerprint of the cluster's CA.
        ca: String,
    },
}

impl Deposit {
    /// `None` for a worker, which has no key.
    pub fn of(role: &Role) -> Result<Option<Self>> {
        let ca = role.ca().fingerprint()?;
        let deposit = |(found_until, _)| Self::Deposited { role: role.name(), found_until, ca };
        Ok(role.towards_etcd().map(deposit))
    }
}

impl HasName for Deposit {
    fn name(&self) -> RoleName {
        let Self::Deposited { role, .. } = self;
        *role
    }
}

impl NodeConfig<Deposit> {
    pub fn redeem(&self, secrets: &Secrets) -> Result<NodeConfig> {
        let Deposit::Deposited { role, found_until, ca } = &self.role;
        ensure!(secrets.ca.certificate.fingerprint()? == *ca, "it holds another cluster's secrets");
        Ok(self.with_role(role.with(secrets, Some(*found_until))))
    }
}
