//! containerd, and where it looks for images.

use base64::prelude::{BASE64_STANDARD, Engine};
use kimg_firstboot::config::{Component, EVERY_REGISTRY, Mirror, NodeConfig, Registry, Settings};

use crate::plan::Content::{PrivateTemplate, Public};
use crate::plan::Plan;
use crate::registry;

const HOSTS: &str = "/etc/containerd/certs.d";
const CAPABILITIES: &str = r#"capabilities = ["pull", "resolve"]"#;

pub fn plan(plan: &mut Plan, config: &NodeConfig) {
    let cluster = &config.cluster;
    plan.file(format!("{HOSTS}/_default/hosts.toml"), Public(hosts(cluster, EVERY_REGISTRY)));
    for (name, Registry { ca, .. }) in &cluster.registries {
        if name != EVERY_REGISTRY {
            plan.file(format!("{HOSTS}/{name}/hosts.toml"), Public(hosts(cluster, name)));
        }
        if let Some(pem) = ca {
            plan.file(format!("{HOSTS}/{name}/ca.crt"), Public(pem.clone()));
        }
    }
    let file = plan.file("/etc/containerd/config.toml", PrivateTemplate(logins(config)));
    let command = plan.command(Component::Containerd).flag("config", file);
    if let Some(proxy) = &cluster.proxy {
        command.environment = proxy.environment(cluster);
    }
}

/// The baked images come first, then the mirrors, and last the registry itself. Names and URLs
/// have been checked to hold nothing that TOML would escape.
fn hosts(cluster: &Settings, name: &str) -> String {
    let trust = |host: &str| match cluster.registries.get(host).and_then(|it| it.ca.as_ref()) {
        Some(_) => format!("ca = \"{HOSTS}/{host}/ca.crt\"\n"),
        None => String::new(),
    };
    let mut mirrors: Vec<&Mirror> = Vec::new();
    for entry in [name, EVERY_REGISTRY].into_iter().filter_map(|key| cluster.registries.get(key)) {
        for mirror in &entry.mirrors {
            if !mirrors.contains(&mirror) {
                mirrors.push(mirror);
            }
        }
    }
    let table = |mirror: &&Mirror| {
        let (url, has_root, trust) = (mirror.url(), mirror.has_api_root(), trust(mirror.host()));
        format!("\n[host.\"{url}\"]\n{CAPABILITIES}\noverride_path = {has_root}\n{trust}")
    };
    let baked = format!("[host.\"http://{}\"]\n{CAPABILITIES}\n", registry::ADDRESS);
    [trust(name), baked].into_iter().chain(mirrors.iter().map(table)).collect()
}

/// containerd gives each login only to the host that it is for.
fn logins(config: &NodeConfig) -> String {
    let table = |(name, registry): (&String, &Registry)| {
        let login = format!("{}:{}", registry.username.as_ref()?, config.passwords.get(name)?.0);
        let host = if name == "docker.io" { "registry-1.docker.io" } else { name };
        Some(format!(
            "\n[plugins.\"io.containerd.grpc.v1.cri\".registry.configs.\"{host}\".auth]\nauth = \"{}\"\n",
            BASE64_STANDARD.encode(login)
        ))
    };
    config.cluster.registries.iter().filter_map(table).collect()
}
