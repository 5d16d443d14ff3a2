//! One cluster's part of a run: its file, its secrets and its nodes' user-data.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use kimg_firstboot::config::{Endpoint, Host, NodeConfig, RoleName};
use time::Duration;

use super::doors::{self, Doors};
use super::lab::Node;
use crate::atomic;
use crate::cluster::{self, credential, node_config};
use crate::problem::Problem;

/// Stands in for a cluster file's floating address. A fleet's go down from here.
const FLOATING_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 14);
const MAX_CLUSTERS: usize = 10;

pub struct Plot {
    /// Where its file goes.
    pub file: PathBuf,
    pub nodes: Vec<Node>,
    pub config: NodeConfig,
}

impl Plot {
    /// Gives the cluster the run's addresses and a door, and writes its file.
    pub fn settle(&mut self, doors: &mut Doors) -> Result<()> {
        let addresses =
            |role| self.nodes.iter().filter(move |it| it.role == role).map(|it| it.address);
        ensure!(doors.apis.len() < MAX_CLUSTERS, "a run has room for {MAX_CLUSTERS} clusters");
        let (door, floating) =
            (doors::listen()?, FLOATING_ADDRESS.to_bits() - doors.apis.len() as u32);
        let (host, settings) = (Host::Address(Ipv4Addr::LOCALHOST), &mut self.config.cluster);
        settings.control_plane = addresses(RoleName::ControlPlane).map(Host::Address).collect();
        settings.etcd = addresses(RoleName::Etcd).map(Host::Address).collect();
        settings.floating_address = settings.floating_address.and(Some(floating.into()));
        settings.endpoint = Some(Endpoint { host, port: door.local_addr()?.port() });
        // These lead to the real cluster's machines, keys and backups.
        (settings.hosts, settings.secrets_in, settings.backup.s3) = Default::default();
        if let Err(invalid) = settings.check() {
            bail!(Problem::new(format!("under `kimg run`, {}", invalid.cause)).hint(invalid.hint));
        }
        let servers = settings
            .floating_address
            .map_or(addresses(RoleName::ControlPlane).collect(), |it| vec![it]);
        doors.apis.push((door, servers));
        Ok(fs_err::write(&self.file, toml::to_string(settings)?)?)
    }

    /// Writes its secrets and its nodes' seeds. Gives its kubeconfig.
    pub fn sow(&self, seed: &[u8], is_secret: bool) -> Result<PathBuf> {
        let (settings, NodeConfig { role, pool, .. }) =
            (cluster::file::read(&self.file)?, &self.config);
        let secrets = role.secrets().with_context(|| {
            Problem::new("the user-data is not a control plane's").hint("give one that is")
        })?;
        cluster::secrets::store(&self.file, secrets)?;
        let found_until = role.towards_etcd().map(|(found_until, _)| found_until);
        for node in &self.nodes {
            let is_trusted = node.role == RoleName::ControlPlane;
            let (pool, role) =
                (pool.clone().filter(|_| is_trusted), node.role.with(secrets, found_until));
            let given = (is_trusted || !is_secret).then(|| seed.into()).into_iter().collect();
            node.write_seed(node_config::user_data(&settings, role, pool, given)?.as_ref())?;
        }
        let (path, text) = (
            self.file.with_extension("kubeconfig"),
            credential::kubeconfig(&settings, secrets, "admin", Duration::days(365))?,
        );
        atomic::create_private(&path, &text).map(|()| path)
    }
}
