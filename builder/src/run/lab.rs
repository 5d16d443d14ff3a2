//! The files of a throw-away cluster: its nodes' seeds, and what a command needs to use it.

use std::ffi::OsString;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::{NodeConfig, Role, RoleName, Secrets, Settings};
use time::OffsetDateTime;

use super::Args;
use super::doors::Doors;
use super::plot::Plot;
use crate::cluster;
use crate::cluster::fleet::{Fleet, Member};
use crate::problem::Problem;

/// The first that QEMU's DHCP server hands out. Containers get the same network.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);

const MAX_NODES: usize = 240;

/// No cluster's name has an underscore.
const FLEET: &str = "_fleet.toml";

/// A /64, which the nodes of a dual-stack cluster have as well.
pub const IPV6_NETWORK: Ipv6Addr = Ipv6Addr::new(0xfd00, 2, 0, 0, 0, 0, 0, 0);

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
    pub address6: Option<Ipv6Addr>,
    pub(super) role: RoleName,
    /// Holds `seed/`, and whatever else its machine needs.
    pub folder: PathBuf,
}

impl Lab {
    pub fn new(
        args: &Args,
        folder: &Path,
        doors: &mut Doors,
        kubectl: Option<PathBuf>,
    ) -> Result<Self> {
        let (mut seed, mut given) = (Vec::new(), None);
        if let Some(path) = &args.user_data {
            seed = cluster::user_data::read(path)?;
            given = cluster::user_data::parse(path, &seed)?.kimg;
        }
        // A `kimg:` key in the given file holds keys that only control planes may see.
        let is_secret = given.is_some();
        let mut lab = Self { folder: folder.into(), nodes: Vec::new(), environment: Vec::new() };
        let fleet = args.cluster.as_deref().map(Fleet::at).transpose()?.flatten();
        let (file, mut plots) = if let Some(mut fleet) = fleet {
            ensure!(
                args.container && !is_secret,
                "a fleet needs --container, and user-data with no `kimg:` key"
            );
            fs_err::write(folder.join(FLEET), fleet.flattened()?)?;
            (folder.join(FLEET), lab.plot_fleet(args, fleet)?)
        } else if kubectl.is_some() || args.cluster.is_some() || is_secret {
            let mut config = given.map_or_else(
                || {
                    Ok(NodeConfig::new(
                        Settings::new("kimg-run".parse()?, Vec::new()),
                        new_role(None)?,
                    ))
                },
                anyhow::Ok,
            )?;
            config.cluster =
                args.cluster.as_deref().map_or(Ok(config.cluster), cluster::file::read)?;
            let file = folder.join("cluster.toml");
            (
                file.clone(),
                vec![Plot { file, nodes: lab.add_nodes(args, "", &config.cluster)?, config }],
            )
        } else {
            let nodes = lab.add_nodes(args, "", &Settings::new("none".parse()?, Vec::new()))?;
            nodes.iter().try_for_each(|node| node.write_seed(&seed))?;
            Default::default()
        };
        plots.iter_mut().try_for_each(|plot| plot.settle(doors))?;
        let kubeconfigs =
            plots.iter().map(|plot| plot.sow(&seed, is_secret)).collect::<Result<Vec<_>>>()?;
        if !plots.is_empty() {
            lab.equip_command(file, kubeconfigs, doors, kubectl)?;
        }
        args.off.iter().try_for_each(|name| lab.switch_off(name))?;
        Ok(lab)
    }

    fn plot_fleet(&mut self, args: &Args, fleet: Fleet) -> Result<Vec<Plot>> {
        let mut plots: Vec<Plot> = Vec::new();
        for Member { own, .. } in fleet.members {
            let role = new_role(plots.first().and_then(|first| first.config.role.secrets()))?;
            let (file, nodes) = (
                self.folder.join(format!("{}.toml", own.name)),
                self.add_nodes(args, &format!("{}-", own.name), &own)?,
            );
            plots.push(Plot {
                file,
                nodes,
                config: NodeConfig::new(Settings { fleet: Some(FLEET.into()), ..own }, role),
            });
        }
        Ok(plots)
    }

    fn add_nodes(&mut self, args: &Args, prefix: &str, cluster: &Settings) -> Result<Vec<Node>> {
        let first = self.nodes.len();
        let roles = [
            (RoleName::ControlPlane, "cp", args.control_planes),
            (RoleName::Worker, "w", args.workers),
            (RoleName::Etcd, "e", args.etcd),
        ];
        for (role, word, count) in roles {
            for name in (1..=count).map(|number| format!("{prefix}{word}{number}")) {
                ensure!(self.nodes.len() < MAX_NODES, "a run has room for {MAX_NODES} nodes");
                let address = Ipv4Addr::from(FIRST_ADDRESS.to_bits() + self.nodes.len() as u32);
                let address6 = cluster
                    .ipv6
                    .as_ref()
                    .map(|_| (IPV6_NETWORK.to_bits() + u128::from(address.octets()[3])).into());
                self.nodes.push(Node {
                    folder: self.folder.join(&name),
                    name,
                    address,
                    address6,
                    role,
                });
            }
        }
        Ok(self.nodes[first..].into())
    }

    fn switch_off(&self, name: &str) -> Result<()> {
        let node = self.nodes.iter().find(|node| node.name == name).with_context(|| {
            let hint = "they are called cp1, cp2 and so on; likewise w1 and e1";
            Problem::new(format!("this run has no node `{name}`")).hint(hint)
        })?;
        Ok(fs_err::write(node.folder.join(OFF), "")?)
    }

    fn equip_command(
        &mut self,
        file: PathBuf,
        kubeconfigs: Vec<PathBuf>,
        doors: &Doors,
        kubectl: Option<PathBuf>,
    ) -> Result<()> {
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
            ("KUBECONFIG", std::env::join_paths(kubeconfigs)?),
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

/// With new secrets, which share the seed of a `sibling`'s.
fn new_role(sibling: Option<&Secrets>) -> Result<Role> {
    let mut secrets = Secrets::generate(OffsetDateTime::now_utc())?;
    secrets.keys.seed = sibling.unwrap_or(&secrets).keys.seed;
    Ok(Role::control_plane(secrets))
}

impl Node {
    pub(super) fn write_seed(&self, user_data: &[u8]) -> Result<()> {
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
