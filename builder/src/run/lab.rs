//! The files of a throw-away cluster: its node's seed, and what a command needs to use it.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use kimg_firstboot::config::user_data::{self, UserData};
use kimg_firstboot::config::{Endpoint, Host, NodeConfig, Secrets, Settings};
use time::{Duration, OffsetDateTime};

use super::Args;
use crate::cluster;
use crate::problem::Problem;

/// The first that QEMU's DHCP server hands out. Containers get the same network.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);

pub struct Lab {
    pub folder: PathBuf,
    pub node: Node,
    /// The port on the host's loopback that leads to the API server.
    pub api_port: u16,
    /// The variables that a command is given.
    pub environment: Vec<(&'static str, OsString)>,
}

#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub address: Ipv4Addr,
    /// Holds `seed/`, and whatever else its machine needs.
    pub folder: PathBuf,
}

impl Lab {
    pub fn new(
        args: &Args,
        folder: &Path,
        api_port: u16,
        kubectl: Option<PathBuf>,
    ) -> Result<Self> {
        let name = String::from("cp1");
        let node = Node { folder: folder.join(&name), name, address: FIRST_ADDRESS };
        let mut lab = Self { folder: folder.into(), node, api_port, environment: Vec::new() };

        let (mut seed, mut given) = (Vec::new(), UserData::default());
        if let Some(path) = &args.user_data {
            seed = cluster::user_data::read(path)?;
            given = cluster::user_data::parse(path, &seed)?;
        }
        let settings = args.cluster.as_deref().map(cluster::file::read).transpose()?;
        if kubectl.is_some() || settings.is_some() || given.kimg.is_some() {
            let config = lab.config(given.kimg, settings)?;
            lab.equip_command(&config, kubectl)?;
            seed = user_data::followed_by(&seed, &user_data::render(&config)?).into();
        }
        lab.node.write_seed(&seed)?;
        Ok(lab)
    }

    fn config(&self, given: Option<NodeConfig>, settings: Option<Settings>) -> Result<NodeConfig> {
        let mut config = match given {
            Some(config) => config,
            None => {
                let secrets = Secrets::generate(OffsetDateTime::now_utc())?;
                cluster::control_plane(Settings::new("kimg-run".parse()?, Vec::new()), secrets)
            }
        };
        let host = Host::Address(Ipv4Addr::LOCALHOST);
        config.cluster = Settings {
            control_plane: vec![Host::Address(self.node.address)],
            endpoint: Some(Endpoint { host, port: self.api_port }),
            ..settings.unwrap_or(config.cluster)
        };
        if let Err(invalid) = config.cluster.check() {
            bail!(Problem::new(format!("under `kimg run`, {}", invalid.cause)).hint(invalid.hint));
        }
        Ok(config)
    }

    fn equip_command(&mut self, config: &NodeConfig, kubectl: Option<PathBuf>) -> Result<()> {
        let NodeConfig { cluster: settings, secrets, .. } = config;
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

    pub fn mac_address(&self) -> String {
        format!("52:54:00:00:02:{:02x}", self.address.octets()[3])
    }
}
