//! What the nodes of one role and pool are told.

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::{DnsName, NodeConfig, Password, Role, Secrets, Settings};
use time::OffsetDateTime;

use crate::problem::Problem;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum RoleName {
    ControlPlane,
    Etcd,
    Worker,
}

impl RoleName {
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

pub fn compose(settings: Settings, role: Role, pool: Option<DnsName>) -> Result<NodeConfig> {
    let mut config = NodeConfig { pool, ..NodeConfig::new(settings, role) };
    let pulls_images = !matches!(config.role, Role::Etcd { .. });
    for (name, registry) in config.cluster.registries.iter().filter(|_| pulls_images) {
        if let Some(variable) = &registry.password_variable {
            config.passwords.insert(name.clone(), password(name, variable)?);
        }
    }
    config.check()?;
    Ok(config)
}

fn password(registry: &str, variable: &str) -> Result<Password> {
    // The variable is not named, in case someone has put the password itself in its place.
    let unset = || {
        Problem::new(format!("the `password_variable` of the registry {registry} is not set"))
            .hint("export the password under the name that the cluster file gives")
    };
    let password = std::env::var(variable).ok().with_context(unset)?;
    ensure!(!password.is_empty(), unset());
    Ok(Password(password))
}
