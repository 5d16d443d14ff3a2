//! Makes the machine what its metadata describes, before anything of Kubernetes starts.

use std::path::Path;

use anyhow::Result;
use kimg_firstboot::config::DnsName;
use kimg_firstboot::layout::KUBELET;

use super::once::Once;
use super::{accounts, files, firewall, identity, mounts, network, scripts, volumes};
use crate::metadata::Metadata;
use crate::step::Step;

/// Only what a cluster's data or secrets depend on can fail the step. As with cloud-init, anything
/// else that goes wrong is reported, and the boot goes on.
pub fn set_up(step: &Step, metadata: &Metadata, name: &DnsName) -> Result<()> {
    let (user_data, instance) = (&metadata.user_data, &metadata.instance);
    let config = &user_data.cloud_config;
    let once = Once::for_instance(&instance.id);
    let report = |what: &str, outcome: Result<()>| {
        outcome.unwrap_or_else(|error| step.note(&format!("{what} failed: {error:#}")));
    };

    if Path::new(KUBELET).exists() && !config.pods_reach_metadata {
        firewall::guard_metadata(&metadata.service)?;
    }
    super::set_name(name)?;
    identity::name_initiators()?;
    network::apply(&metadata.network)?;
    let needs_network = !metadata.network.is_empty()
        || !config.mounts.is_empty()
        || user_data.boot_scripts.iter().chain(&user_data.scripts).next().is_some();
    if needs_network {
        network::await_addresses(step, &metadata.network)?;
    }
    report("ntp", files::set_time_servers(&config.time_servers, instance.time_server));
    for (number, script) in (1..).zip(&user_data.boot_scripts) {
        let name = once.name(&format!("boot-{number}"));
        report(&format!("boot script {number}"), scripts::run(step, &name, script, &instance.id));
    }

    volumes::mount_all(step, &config.volumes)?;
    let groups = &config.accounts.groups;
    report("groups", once.run_for("groups", groups, || accounts::add_groups(&config.accounts)));
    let users = config.accounts.users(&instance.keys);
    for user in &users {
        let added = once.run_for(&format!("user-{}", user.name), user, || accounts::add_user(user));
        report(&format!("adding the user {}", user.name), added);
    }
    report("groups", once.run_for("members", groups, || accounts::add_members(&config.accounts)));
    report("giving sudo rules", accounts::grant_sudo(&users));
    report("giving SSH keys", accounts::authorise_all(&users));
    let write_files = |deferred| {
        for (index, file) in config.files.iter().enumerate().filter(|(_, it)| it.defer == deferred)
        {
            report(&format!("writing {}", file.path.as_str()), files::write(&once, index, file));
        }
    };
    write_files(false);
    mounts::mount_all(step, &config.mounts)?;
    write_files(true);
    report("ca_certs", files::trust(&config.ca_certs));
    if users.iter().any(|user| !user.ssh_authorized_keys.is_empty()) {
        report("starting SSH", identity::start_ssh(&once, &config.accounts.host_keys));
    }

    for (number, script) in (1..).zip(&user_data.scripts) {
        let task = format!("script-{number}");
        let run = || {
            let outcome = scripts::run(step, &once.name(&task), script, &instance.id);
            report(&format!("script {number}"), outcome);
            once.flush()
        };
        once.run(&task, run)?;
    }
    Ok(())
}
