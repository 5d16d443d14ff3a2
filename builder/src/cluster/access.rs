//! What an operator brings to a command: the cluster's files, a way in, and consent.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use kimg_firstboot::config::{DnsName, Secrets, Settings};

use super::agents::{Agents, Route};
use super::credential::Credential;
use super::fleet::{Fleet, Member};
use super::{file, secrets};
use crate::problem::Problem;

#[derive(Clone, Debug, clap::Args)]
pub struct Cluster {
    #[arg(value_name = "CLUSTER.toml")]
    pub file: PathBuf,
    /// A shell command that prints the secrets, such as `sops -d cluster.secrets.enc`
    #[arg(long, env = "KIMG_SECRETS_COMMAND", value_name = "COMMAND")]
    pub secrets_command: Option<String>,
}

impl Cluster {
    pub fn open(&self) -> Result<(Settings, Secrets)> {
        Ok((file::read(&self.file)?, secrets::load(&self.file, self.secrets_command.as_deref())?))
    }
}

#[derive(Clone, Debug, clap::Args)]
pub struct Remote {
    #[command(flatten)]
    pub cluster: Cluster,
    /// Use this file from `kimg cluster credential` in place of the secrets
    #[arg(long, env = "KIMG_CREDENTIAL", value_name = "FILE")]
    credential: Option<String>,
    /// Reach the nodes through this SOCKS 5 proxy
    #[arg(long, env = "KIMG_SOCKS", value_name = "ADDRESS:PORT")]
    socks: Option<SocketAddr>,
    /// Reach the nodes through this host, as `ssh` names it
    #[arg(long, env = "KIMG_BASTION", value_name = "[USER@]HOST")]
    bastion: Option<String>,
}

impl Remote {
    /// The same way into each cluster of a fleet, with its name. `None` for a cluster's own file.
    pub fn of_fleet(&self) -> Result<Option<Vec<(DnsName, Self)>>> {
        let into = |member: Member| {
            let cluster = Cluster { file: member.file, ..self.cluster.clone() };
            (member.own.name, Self { cluster, ..self.clone() })
        };
        Ok(Fleet::at(&self.cluster.file)?
            .map(|fleet| fleet.members.into_iter().map(into).collect()))
    }

    pub fn agents(&self) -> Result<Agents> {
        let Some(path) = self.credential.as_deref().filter(|path| !path.is_empty()) else {
            return Ok(self.agents_with_secrets()?.0);
        };
        let settings = file::read(&self.cluster.file)?;
        Agents::meet(
            settings,
            Credential::read(path.as_ref(), &self.cluster.file)?,
            None,
            self.route()?,
        )
    }

    /// For what no operator's credential is enough for.
    pub fn agents_with_secrets(&self) -> Result<(Agents, Secrets)> {
        let (settings, secrets) = self.cluster.open()?;
        let (credential, keys) = (Credential::of_key_holder(&secrets)?, Some(secrets.keys.clone()));
        Ok((Agents::meet(settings, credential, keys, self.route()?)?, secrets))
    }

    fn route(&self) -> Result<Route> {
        match self.bastion.as_deref().filter(|host| !host.is_empty()) {
            Some(host) => Route::through_bastion(host),
            None => Ok(Route::through(self.socks)),
        }
    }
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Consent {
    /// Do not ask first
    #[arg(long)]
    yes: bool,
    /// Say what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl Consent {
    /// Says what is about to be done. Gives whether to do it.
    pub fn to(self, plan: &str) -> Result<bool> {
        eprintln!("{plan}");
        if self.dry_run || self.yes {
            return Ok(!self.dry_run);
        }
        let unasked = Problem::new("this needs your consent, and there is no terminal to ask at");
        ensure!(std::io::stdin().is_terminal(), unasked.hint("add --yes"));
        eprint!("Go ahead? [y/N] ");
        let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was changed");
        Ok(true)
    }
}
