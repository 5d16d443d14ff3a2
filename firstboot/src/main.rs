//! A kimg node's init, bootstrapper and resident agent.

mod agent;
mod boot;
mod cloud;
mod cni;
mod etcd;
mod host;
mod install;
mod kube;
mod metadata;
mod plan;
mod record;
mod registry;
mod services;
mod step;
mod system;
mod template;

use std::convert::Infallible;

use anyhow::{Result, bail};

const USAGE: &str = "usage: kimg-firstboot agent | exec COMPONENT | container [SYSTEMD_ARGUMENT..]";

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>())? {}
}

fn run(arguments: &[&str]) -> Result<Infallible> {
    let is_init = std::process::id() == 1;
    match arguments {
        ["/init", for_systemd @ ..] if is_init => boot::from_initrd(for_systemd),
        [_, "container", for_systemd @ ..] if is_init => boot::in_container(for_systemd),
        [_, "agent"] => agent::run(),
        [_, "exec", component] => services::exec(component),
        _ => bail!("{USAGE}\nA node runs this program by itself."),
    }
}
