//! containerd, and where it looks for images.

use std::collections::BTreeMap;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use kimg_firstboot::config::{Component, EVERY_REGISTRY, Mirror, NodeConfig, Registry, Settings};

use crate::plan::Content::{PrivateTemplate, Public};
use crate::plan::Plan;
use crate::registry::{self, BakedImages};
use crate::services;
use crate::system::{self, PUBLIC};

const HOSTS: &str = "/etc/containerd/certs.d";
const CAPABILITIES: &str = r#"capabilities = ["pull", "resolve"]"#;

const LAST_BAKED: &str = "/var/lib/kimg/baked.v1.json";
const SPARE_BAKED: &str = "/var/lib/kimg/spare-baked.v1.json";

/// Of registries that the settings no longer list.
pub fn remove_stale_hosts(cluster: &Settings) -> Result<()> {
    for folder in fs_err::read_dir(HOSTS)? {
        let folder = folder?;
        let name = folder.file_name().to_string_lossy().into_owned();
        let text = std::fs::read_to_string(folder.path().join("hosts.toml")).unwrap_or_default();
        if text.contains(registry::ADDRESS)
            && name != "_default"
            && !cluster.registries.contains_key(&name)
        {
            system::remove_folder(folder.path())?;
        }
    }
    Ok(())
}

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

/// containerd would go on using what a tag meant in the node's last image.
pub fn forget_moved_tags(images: &BakedImages) -> Result<()> {
    // Without it, there is only less to forget.
    let mut known: BTreeMap<String, String> =
        system::load(LAST_BAKED).ok().flatten().unwrap_or_default();
    let before = known.clone();
    for (name, digest) in images.tags() {
        if known.insert(name.into(), digest.into()).is_some_and(|last| last != digest) {
            services::start_and_wait(Component::Containerd)?;
            system::run("ctr", &["--namespace=k8s.io", "images", "remove", name])?;
        }
    }
    if known == before {
        Ok(())
    } else {
        system::write(LAST_BAKED, serde_json::to_vec(&known)?, PUBLIC)
    }
}

pub fn note_spares_images(names: &[String]) -> Result<()> {
    system::write(SPARE_BAKED, serde_json::to_vec(names)?, PUBLIC)
}

/// Pulls the baked images that the spare slot lacks, since pods name them until an upgrade has ended.
pub fn keep_outgoing_images(images: &BakedImages) -> Result<()> {
    let (own, spare) = (images.names(), system::load::<Vec<String>>(SPARE_BAKED).ok().flatten());
    let is_outgoing = |name: &String| spare.as_ref().is_some_and(|it| !it.contains(name));
    let outgoing = own.iter().zip(images.tags()).filter(|(name, _)| is_outgoing(name));
    for name in outgoing.flat_map(|(_, (tagged, digest))| names_in_containerd(tagged, digest)) {
        let pull = |options: &[&str]| {
            let command = ["--namespace=k8s.io", "images", "pull", "--hosts-dir", HOSTS];
            system::run("ctr", &[&command[..], options, &[&name]].concat())
        };
        // containerd 2 would ask for other platforms' manifests. 1.7 does not, and lacks the option.
        if let Err(error) = pull(&["--skip-metadata"]).or_else(|_| pull(&[])) {
            // The other image may be what this node needs in order to work again.
            eprintln!("cannot keep {name}: {error:#}");
        }
    }
    note_spares_images(&own)
}

/// A pod's `REPOSITORY:TAG@DIGEST` is looked up without its tag.
fn names_in_containerd(name: &str, digest: &str) -> Vec<String> {
    match name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
        Some((repository, _)) => vec![name.into(), format!("{repository}@{digest}")],
        None => vec![format!("{name}@{digest}")],
    }
}

/// A kubelet that is stopped leaves them running.
pub fn kill_containers() {
    let tasks = system::run("ctr", &["--namespace=k8s.io", "tasks", "list", "--quiet"]);
    for task in tasks.unwrap_or_default().lines() {
        let _it_may_have_ended = system::run(
            "ctr",
            &["--namespace=k8s.io", "tasks", "kill", "--all", "--signal=SIGKILL", task],
        );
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
