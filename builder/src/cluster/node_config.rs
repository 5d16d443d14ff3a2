//! What the nodes of one role and pool are told.

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::user_data::{self, MAX_BYTES};
use kimg_firstboot::config::{DnsName, NodeConfig, Password, Role, Settings};

use crate::problem::Problem;

/// The cluster's cloud-config, the pool's, the pieces in `more`, and last the `kimg:` key.
pub fn user_data(
    settings: &Settings,
    role: Role,
    pool: Option<DnsName>,
    more: Vec<Vec<u8>>,
) -> Result<String> {
    let mut config = NodeConfig { pool, ..NodeConfig::new(settings.clone(), role) };
    config.check()?;
    let carried =
        [&settings.cloud_config].into_iter().chain(config.pool().map(|it| &it.cloud_config));
    let pieces: Vec<_> =
        carried.flatten().map(|text| text.to_string().into()).chain(more).collect();

    config.cluster = config.cluster.for_nodes();
    let pulls_images = !matches!(config.role, Role::Etcd { .. });
    for (name, registry) in settings.registries.iter().filter(|_| pulls_images) {
        if let Some(variable) = &registry.password_variable {
            config.passwords.insert(name.clone(), password(name, variable)?);
        }
    }
    let own = user_data::render(&config)?;
    Ok(if pieces.is_empty() { own } else { user_data::followed_by(&pieces, &own) })
}

pub fn check_size(user_data: &str) -> Result<()> {
    let cause =
        format!("the user-data would take {} bytes, and EC2 allows 16 KiB", user_data.len());
    let hint = "move files from `cloud_config` into the recipe";
    ensure!(user_data.len() < MAX_BYTES, Problem::new(cause).hint(hint));
    Ok(())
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
