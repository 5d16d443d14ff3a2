//! What the nodes of one role and pool are told.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::user_data::{self, MAX_BYTES};
use kimg_firstboot::config::{
    Bucket, Deposit, DnsName, HasName, NodeConfig, Password, Role, RoleName, Settings,
};

use crate::problem::Problem;

/// The pieces in `more`, and last the `kimg:` key.
pub fn user_data(
    settings: &Settings,
    role: Role,
    pool: Option<DnsName>,
    more: Vec<Vec<u8>>,
) -> Result<String> {
    let mut config = NodeConfig { pool, ..NodeConfig::new(settings.clone(), role) };
    config.check()?;
    config.passwords = passwords(settings, config.role.name())?;
    let render = |has_all_pools: bool| {
        let cluster = settings.for_pools(|name| has_all_pools || name == config.pool_name());
        let config = NodeConfig { cluster, ..config.clone() };
        let own = match Deposit::of(&config.role)?.filter(|_| settings.secrets_in.is_some()) {
            Some(deposit) => user_data::render(&config.with_role(deposit))?,
            None => user_data::render(&config)?,
        };
        anyhow::Ok(if more.is_empty() { own } else { user_data::followed_by(&more, &own) })
    };
    // Control planes know all settings. What does not fit reaches them by `cluster apply`.
    let whole = render(config.role.name() == RoleName::ControlPlane)?;
    if whole.len() < MAX_BYTES { Ok(whole) } else { render(false) }
}

pub fn passwords(settings: &Settings, role: RoleName) -> Result<BTreeMap<String, Password>> {
    let logins = settings.registries.iter().filter(|_| role != RoleName::Etcd);
    let logins = logins.map(|(name, it)| (&**name, &it.password_variable));
    let bucket = settings.backup.s3.iter().filter(|_| role == RoleName::ControlPlane);
    let all = logins.chain(bucket.map(|it| (Bucket::PASSWORD, &it.secret_variable)));
    let named = all.filter_map(|(name, variable)| Some((name, variable.as_ref()?)));
    named.map(|(name, variable)| Ok((name.into(), password(name, variable)?))).collect()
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
        Problem::new(format!("the variable that holds the password for {registry} is not set"))
            .hint("export the password under the name that the cluster file gives")
    };
    let password = std::env::var(variable).ok().with_context(unset)?;
    ensure!(!password.is_empty(), unset());
    Ok(Password(password))
}
