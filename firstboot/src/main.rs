//! A kimg node's init, bootstrapper and resident agent.

mod addons;
mod agent;
mod api;
mod backup;
mod boot;
mod certificates;
mod cloud;
mod cni;
mod edition;
mod efi;
mod etcd;
mod host;
mod http;
mod install;
mod kube;
mod metadata;
mod node;
mod plan;
mod record;
mod registry;
mod services;
mod slots;
mod step;
mod system;
mod template;

use anyhow::{Result, bail};

const USAGE: &str = "usage: kimg-firstboot agent | watchdog | exec COMPONENT | credential CERTIFICATE KEY \
                     | container [SYSTEMD_ARGUMENT..]";

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>())? {}
}

fn run(arguments: &[&str]) -> Result<!> {
    let is_init = std::process::id() == 1;
    match arguments {
        ["/init", for_systemd @ ..] if is_init => boot::from_initrd(for_systemd),
        [_, "container", for_systemd @ ..] if is_init => boot::in_container(for_systemd),
        [_, "agent"] => agent::run(),
        [_, "watchdog"] => slots::watchdog::run(),
        [_, "credential", certificate, key] => {
            println!("{}", certificates::credential(certificate, key)?);
            std::process::exit(0)
        }
        [_, "exec", component] => services::exec(component),
        _ => bail!("{USAGE}\nA node runs this program by itself."),
    }
}
