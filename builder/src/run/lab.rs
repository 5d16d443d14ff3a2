//! The files of a throw-away cluster: its nodes' seeds, and what a command needs to use it.

use std::ffi::OsString;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use kimg_firstboot::config::user_data::UserData;
use kimg_firstboot::config::{Endpoint, Host, NodeConfig, Role, RoleName, Secrets, Settings};
use time::{Duration, OffsetDateTime};

use super::Args;
use super::doors::Doors;
use crate::cluster;
use crate::cluster::node_config;
use crate::problem::Problem;

/// The first that QEMU's DHCP server hands out. Containers get the same network.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);

/// Stands in for a cluster file's floating address.
const FLOATING_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 14);

/// A /64, which the nodes of a dual-stack cluster have as well.
pub const IPV6_NETWORK: Ipv6Addr = Ipv6Addr::new(0xfd00, 2, 0, 0, 0, 0, 0, 0);

/// While a node's folder has this file, its power is cut.
const OFF: &str = "off";

pub struct Lab {
    pub folder: PathBuf,
    /// The control planes come first.
    pub nodes: Vec<Node>,
    /// Where the API is to be looked for, in order.
    pub api_servers: Vec<Ipv4Addr>,
    /// The variables that a command is given.
    pub environment: Vec<(&'static str, OsString)>,
}

#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub address: Ipv4Addr,
    pub address6: Option<Ipv6Addr>,
    role: RoleName,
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
        let roles = [
            (RoleName::ControlPlane, "cp", args.control_planes),
            (RoleName::Worker, "w", args.workers),
            (RoleName::Etcd, "e", args.etcd),
        ];
        let named = roles.into_iter().flat_map(|(role, prefix, count)| {
            (1..=count).map(move |number| (format!("{prefix}{number}"), role))
        });
        let place = |((name, role), address): ((String, _), u32)| Node {
            folder: folder.join(&name),
            name,
            address: address.into(),
            address6: None,
            role,
        };
        let nodes = named.zip(FIRST_ADDRESS.to_bits()..).map(place).collect();
        let (api_servers, environment) = Default::default();
        let mut lab = Self { folder: folder.into(), nodes, api_servers, environment };

        let (mut seed, mut given) = (Vec::new(), UserData::default());
        if let Some(path) = &args.user_data {
            seed = cluster::user_data::read(path)?;
            given = cluster::user_data::parse(path, &seed)?;
        }
        let settings = args.cluster.as_deref().map(cluster::file::read).transpose()?;
        if kubectl.is_some() || settings.is_some() || given.kimg.is_some() {
            // A `kimg:` key in the given file holds keys that only control planes may see.
            let is_secret = given.kimg.is_some();
            let config = lab.config(given.kimg, settings, doors)?;
            let secrets = config.role.secrets().with_context(|| {
                Problem::new("the user-data is not a control plane's").hint("give one that is")
            })?;
            lab.equip_command(&config.cluster, secrets, doors, kubectl)?;
            lab.lay_network(&config.cluster);
            let found_until = config.role.towards_etcd().map(|(found_until, _)| found_until);
            for node in &lab.nodes {
                let is_trusted = node.role == RoleName::ControlPlane;
                let pool = config.pool.clone().filter(|_| is_trusted);
                let role = node.role.with(secrets, found_until);
                let given = (is_trusted || !is_secret).then(|| seed.clone()).into_iter().collect();
                node.write_seed(
                    node_config::user_data(&config.cluster, role, pool, given)?.as_ref(),
                )?;
            }
        } else {
            lab.nodes.iter().try_for_each(|node| node.write_seed(&seed))?;
        }
        args.off.iter().try_for_each(|name| lab.switch_off(name))?;
        Ok(lab)
    }

    fn addresses(&self, role: RoleName) -> impl Iterator<Item = Ipv4Addr> {
        self.nodes.iter().filter(move |node| node.role == role).map(|node| node.address)
    }

    fn lay_network(&mut self, cluster: &Settings) {
        self.api_servers = match cluster.floating_address {
            Some(floating) => vec![floating],
            None => self.addresses(RoleName::ControlPlane).collect(),
        };
        for node in self.nodes.iter_mut().filter(|_| cluster.ipv6.is_some()) {
            let number = u128::from(node.address.octets()[3]);
            node.address6 = Some((IPV6_NETWORK.to_bits() + number).into());
        }
    }

    fn switch_off(&self, name: &str) -> Result<()> {
        let node = self.nodes.iter().find(|node| node.name == name).with_context(|| {
            let hint = "they are called cp1, cp2 and so on; likewise w1 and e1";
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
        let settings = settings.unwrap_or(config.cluster);
        config.cluster = Settings {
            control_plane: self.addresses(RoleName::ControlPlane).map(Host::Address).collect(),
            etcd: self.addresses(RoleName::Etcd).map(Host::Address).collect(),
            floating_address: settings.floating_address.and(Some(FLOATING_ADDRESS)),
            endpoint: Some(Endpoint { host, port: doors.api.local_addr()?.port() }),
            hosts: Default::default(),
            secrets_in: None,
            ..settings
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
            ("KIMG_CREDENTIAL", "".into()),
            ("KIMG_BASTION", "".into()),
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
