//! The files of a throw-away cluster: its nodes' seeds, and what a command needs to use it.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use kimg_firstboot::config::user_data::{self, UserData};
use kimg_firstboot::config::{Endpoint, Host, NodeConfig, Role, Secrets, Settings};
use time::{Duration, OffsetDateTime};

use super::Args;
use super::doors::Doors;
use crate::cluster;
use crate::problem::Problem;

/// The first that QEMU's DHCP server hands out. Containers get the same network.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);

/// While a node's folder has this file, its power is cut.
const OFF: &str = "off";

pub struct Lab {
    pub folder: PathBuf,
    /// The control planes come first.
    pub nodes: Vec<Node>,
    /// The variables that a command is given.
    pub environment: Vec<(&'static str, OsString)>,
}

#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub address: Ipv4Addr,
    is_worker: bool,
    /// Holds `seed/`, and whatever else its machine needs.
    pub folder: PathBuf,
}

impl Lab {
    pub fn new(
        args: &Args,
        folder: &Path,
        doors: &Doors,
        kubectl: Option<PathBuf>,
    ) -> Result<Self> {
        let control_planes = (1..=args.control_planes).map(|number| (format!("cp{number}"), false));
        let workers = (1..=args.workers).map(|number| (format!("w{number}"), true));
        let place = |((name, is_worker), address): ((String, _), u32)| Node {
            folder: folder.join(&name),
            name,
            address: address.into(),
            is_worker,
        };
        let nodes =
            control_planes.chain(workers).zip(FIRST_ADDRESS.to_bits()..).map(place).collect();
        let mut lab = Self { folder: folder.into(), nodes, environment: Vec::new() };

        let (mut seed, mut given) = (Vec::new(), UserData::default());
        if let Some(path) = &args.user_data {
            seed = cluster::user_data::read(path)?;
            given = cluster::user_data::parse(path, &seed)?;
        }
        let settings = args.cluster.as_deref().map(cluster::file::read).transpose()?;
        // A `kimg:` key in the given file holds the keys, which no worker may see.
        let mut for_workers = if given.kimg.is_some() { Vec::new() } else { seed.clone() };
        if kubectl.is_some() || settings.is_some() || given.kimg.is_some() {
            let config = lab.config(given.kimg, settings, doors)?;
            let secrets = config.role.secrets().with_context(|| {
                Problem::new("the user-data is a worker's").hint("give a control plane's")
            })?;
            lab.equip_command(&config.cluster, secrets, doors, kubectl)?;
            let worker = NodeConfig::new(config.cluster.clone(), Role::worker(secrets));
            for_workers = user_data::followed_by(&for_workers, &user_data::render(&worker)?).into();
            seed = user_data::followed_by(&seed, &user_data::render(&config)?).into();
        }
        for node in &lab.nodes {
            node.write_seed(if node.is_worker { &for_workers } else { &seed })?;
        }
        args.off.iter().try_for_each(|name| lab.switch_off(name))?;
        Ok(lab)
    }

    pub fn control_planes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| !node.is_worker)
    }

    fn switch_off(&self, name: &str) -> Result<()> {
        let node = self.nodes.iter().find(|node| node.name == name).with_context(|| {
            let hint = "they are called cp1, cp2 and so on, then w1, w2 and so on";
            Problem::new(format!("this run has no node `{name}`")).hint(hint)
        })?;
        Ok(fs_err::write(node.folder.join(OFF), "")?)
    }

    fn config(
        &self,
        given: Option<NodeConfig>,
        settings: Option<Settings>,
        doors: &Doors,
    ) -> Result<NodeConfig> {
        let mut config = match given {
            Some(config) => config,
            None => {
                let role = Role::control_plane(Secrets::generate(OffsetDateTime::now_utc())?);
                NodeConfig::new(Settings::new("kimg-run".parse()?, Vec::new()), role)
            }
        };
        let host = Host::Address(Ipv4Addr::LOCALHOST);
        config.cluster = Settings {
            control_plane: self.control_planes().map(|node| Host::Address(node.address)).collect(),
            endpoint: Some(Endpoint { host, port: doors.api.local_addr()?.port() }),
            ..settings.unwrap_or(config.cluster)
        };
        if let Err(invalid) = config.cluster.check() {
            bail!(Problem::new(format!("under `kimg run`, {}", invalid.cause)).hint(invalid.hint));
        }
        Ok(config)
    }

    fn equip_command(
        &mut self,
        settings: &Settings,
        secrets: &Secrets,
        doors: &Doors,
        kubectl: Option<PathBuf>,
    ) -> Result<()> {
        let file = self.folder.join("cluster.toml");
        fs_err::write(&file, toml::to_string(settings)?)?;
        cluster::secrets::store(&file, secrets)?;

        let kubeconfig = self.folder.join("kubeconfig");
        let text = cluster::kubeconfig(settings, secrets, "admin", Duration::days(365))?;
        cluster::secrets::create_private(&kubeconfig, &text)?;

        let programs = self.folder.join("bin");
        fs_err::create_dir(&programs)?;
        if let Some(kubectl) = kubectl {
            fs_err::os::unix::fs::symlink(std::path::absolute(kubectl)?, programs.join("kubectl"))?;
        }
        let path = std::env::var_os("PATH").unwrap_or_default();
        let path =
            std::env::join_paths([programs].into_iter().chain(std::env::split_paths(&path)))?;
        self.environment = vec![
            ("KIMG_CLUSTER", file.into()),
            ("KIMG_NODES", self.folder.clone().into()),
            ("KIMG_SOCKS", doors.agents.local_addr()?.to_string().into()),
            ("KUBECONFIG", kubeconfig.into()),
            ("KUBECACHEDIR", self.folder.join("kubectl-cache").into()),
            ("PATH", path),
            // The caller's may name a real cluster's secrets.
            ("KIMG_SECRETS", "".into()),
            ("KIMG_SECRETS_COMMAND", "".into()),
        ];
        Ok(())
    }
}

impl Node {
    fn write_seed(&self, user_data: &[u8]) -> Result<()> {
        let (seed, name) = (self.folder.join("seed"), &self.name);
        fs_err::create_dir_all(&seed)?;
        fs_err::write(
            seed.join("meta-data"),
            format!("instance-id: {name}\nlocal-hostname: {name}\n"),
        )?;
        Ok(fs_err::write(seed.join("user-data"), user_data)?)
    }

    pub fn is_off(&self) -> bool {
        self.folder.join(OFF).exists()
    }

    pub fn mac_address(&self) -> String {
        format!("52:54:00:00:02:{:02x}", self.address.octets()[3])
    }
}
