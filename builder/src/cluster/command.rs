//! The subcommands of `kimg cluster`.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::{Component, DnsName, Endpoint, Host, RoleName, Span};
use kimg_firstboot::remote::Request;
use serde_json::json;
use time::format_description::well_known::Rfc3339;
use time::{Duration, OffsetDateTime};

use super::access::{Cluster, Consent, Remote};
use super::credential::{self, Credential};
use super::session::{self, Needs, Session};
use super::upgrade::{self, Report, Upgrade};
use super::{
    apply, backup, configure, defragment, found, logs, node_config, remove, restore, roll, rotate,
    secrets, status,
};
use crate::atomic;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Create the cluster's secrets, beside its file
    Init(Cluster),
    /// Print the cloud-init user-data for the nodes of one role
    UserData {
        #[command(flatten)]
        cluster: Cluster,
        /// control-plane, etcd or worker
        #[arg(long)]
        role: RoleName,
        /// Take labels, taints and kubelet settings from this pool [default: the role's name]
        #[arg(long)]
        pool: Option<DnsName>,
        /// Let a blank node found the cluster until this time, such as 2030-01-31T18:00:00Z
        /// [default: 24 hours after `cluster init`]
        #[arg(long, value_name = "TIME", value_parser = parse_time)]
        found_until: Option<OffsetDateTime>,
    },
    /// Print an administrator's kubeconfig
    Kubeconfig {
        #[command(flatten)]
        cluster: Cluster,
        /// The name that the API server and its audit log know the holder by
        #[arg(long, default_value = "admin")]
        user: String,
        /// How long its certificate lasts
        #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..=3650))]
        days: u16,
        /// Where to reach the API, if not at the cluster's endpoint
        #[arg(long, value_name = "HOST[:PORT]")]
        server: Option<Endpoint>,
    },
    /// Write a named operator's credential, which expires and holds no CA's key
    Credential {
        #[command(flatten)]
        cluster: Cluster,
        /// Whom agents are to name in their journals
        name: String,
        /// How long it lasts
        #[arg(long, value_name = "TIME", default_value = "30d")]
        lifetime: Span,
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Let blank nodes found an empty cluster, after their own permit has ended
    Found(Change<NoMore>),
    /// Roll the cluster file's changes through the nodes
    Apply(Change<configure::Args>),
    /// Move the nodes to another image, or back
    Upgrade(Change<upgrade::Args>),
    /// Drain and reboot the nodes, in a safe order
    Reboot(Change<roll::Args>),
    /// Take a backup now, or fetch an earlier one
    Backup {
        #[command(flatten)]
        remote: Remote,
        #[command(flatten)]
        args: backup::Args,
    },
    /// Start the cluster anew, from a surviving member or a backup
    Restore(Change<restore::Args>),
    /// Take a node out of the cluster, dead or alive
    Remove(Change<remove::Args>),
    /// Take a node out, and erase its state so that it can be used again
    Reset(Change<remove::ResetArgs>),
    /// Replace the join token, the service-account key or the encryption key
    Rotate(Change<rotate::Args>),
    /// Give back the free space in etcd's files, one member at a time
    Defragment(Change<NoMore>),
    /// Ask every node's agent how it is; exit with 0 if all are healthy
    Status {
        #[command(flatten)]
        remote: Remote,
        /// Also ask this worker, which the cluster may not know yet
        #[arg(long, value_name = "HOST")]
        node: Vec<Host>,
        #[arg(long)]
        json: bool,
    },
    /// Print the end of a node's log for this boot
    Logs {
        #[command(flatten)]
        remote: Remote,
        /// Its name, or its address
        node: Host,
        /// Such as etcd, kube-apiserver or kubelet [default: the agent]
        #[arg(value_parser = parse_component)]
        component: Option<Component>,
        #[arg(short = 'n', long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=10_000))]
        lines: u32,
        /// Show the boot in which a new image last failed
        #[arg(long, conflicts_with = "component")]
        failed: bool,
    },
}

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Change<A: clap::Args> {
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    args: A,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Debug, clap::Args)]
pub struct NoMore {}

impl<A: clap::Args> Change<A> {
    fn make<T>(&self, deed: &str, work: impl FnOnce(&Session, &A) -> Result<T>) -> Result<T> {
        let mut agents = self.remote.agents()?;
        session::hold(&mut agents, (deed, Needs::Majority), self.consent, |it| work(it, &self.args))
    }

    /// In each cluster, with its file, until one fails.
    fn make_everywhere<T>(
        &self,
        deed: &str,
        work: impl Fn(&Session, &Path) -> Result<T>,
    ) -> Result<Vec<T>> {
        let make = |remote: &Remote| {
            let work = |session: &Session| work(session, &remote.cluster.file);
            session::hold(&mut remote.agents()?, (deed, Needs::Majority), self.consent, work)
        };
        let Some(fleet) = self.remote.of_fleet()? else { return Ok(vec![make(&self.remote)?]) };
        let each = fleet.iter().inspect(|(name, _)| eprintln!("cluster {name}"));
        each.map(|(name, remote)| make(remote).with_context(|| format!("cluster {name}"))).collect()
    }
}

fn parse_component(text: &str) -> Result<Component, String> {
    let known =
        || format!("choose among {}", Component::SERVICES.map(|it| it.to_string()).join(", "));
    Component::SERVICES.into_iter().find(|it| it.to_string() == text).ok_or_else(known)
}

fn parse_time(text: &str) -> Result<OffsetDateTime, &'static str> {
    OffsetDateTime::parse(text, &Rfc3339).map_err(|_| "write it like 2030-01-31T18:00:00Z")
}

pub fn run(command: Command) -> Result<()> {
    if matches!(command, Command::UserData { .. } | Command::Kubeconfig { .. }) {
        keep_output_private()?;
    }
    let output = match command {
        Command::Init(cluster) => return secrets::init(&cluster),
        Command::UserData { cluster, role, pool, found_until } => {
            let (settings, secrets) = cluster.open()?;
            let founder =
                if settings.etcd.is_empty() { RoleName::ControlPlane } else { RoleName::Etcd };
            let founds = role == founder;
            ensure!(founds || found_until.is_none(), "--found-until is for nodes that run etcd");
            let permit_end = found_until.unwrap_or(secrets.created.permit_end());
            if founds && permit_end <= OffsetDateTime::now_utc() {
                eprintln!(
                    "note: the permit to found this cluster has ended. Blank nodes will join it if \
                     it exists, and otherwise wait for `kimg cluster found`"
                );
            }
            settings.refusals().iter().for_each(|refusal| eprintln!("note: {refusal}"));
            let role = role.with(&secrets, found_until);
            let user_data = node_config::user_data(&settings, role, pool, Vec::new())?;
            node_config::check_size(&user_data).map(|()| user_data)?
        }
        Command::Kubeconfig { cluster, user, days, server } => {
            let (mut settings, secrets) = cluster.open()?;
            settings.endpoint = server.or(settings.endpoint);
            credential::kubeconfig(&settings, &secrets, &user, Duration::days(days.into()))?
        }
        Command::Credential { cluster, name, lifetime, output } => {
            let credential = Credential::named(&cluster.open()?.1, &name, lifetime)?;
            return atomic::create_private(&output, &serde_json::to_string_pretty(&credential)?);
        }
        Command::Status { remote, node, json } => {
            return status::run(&remote, &node, json);
        }
        Command::Logs { remote, node, component, lines, failed } => {
            let request =
                if failed { Request::FailedBoot } else { Request::Logs { component, lines } };
            logs::fetch(&remote.agents()?, node, &request)?
        }
        Command::Backup { remote, args } => backup::run(&remote.agents()?, &args)?,
        Command::Found(it) => return found::run(&it.remote.agents()?, it.consent),
        Command::Apply(it) => {
            return it
                .make_everywhere("apply", |session, file| apply::run(session, file, &it.args))
                .map(drop);
        }
        Command::Upgrade(it) => {
            let upgrade = Upgrade::new(&it.args)?;
            let reports = it.make_everywhere("upgrade", |session, _| upgrade.run(session))?;
            reports.iter().map(|each| report(&it.args.roll, each)).collect()
        }
        Command::Reboot(it) => {
            report(&it.args, &Report { turns: it.make("reboot", roll::reboot)?, bytes_moved: 0 })
        }
        Command::Remove(it) => return it.make("remove", remove::remove),
        Command::Reset(it) => return it.make("reset", remove::reset),
        Command::Defragment(it) => {
            return it.make("defragment", |session, _| defragment::run(session));
        }
        Command::Restore(Change { remote, args, consent }) => {
            let (mut agents, secrets) = remote.agents_with_secrets()?;
            let backup = args.open(&secrets)?;
            let restore = |session: &Session| restore::run(session, &args, backup);
            return session::hold(&mut agents, ("restore", Needs::Anyone), consent, restore);
        }
        Command::Rotate(Change { remote, args, consent }) => {
            let (mut agents, secrets) = remote.agents_with_secrets()?;
            let rotate = |session: &Session| rotate::run(session, &remote.cluster, &secrets, &args);
            return session::hold(&mut agents, ("rotate", Needs::Majority), consent, rotate);
        }
    };
    Ok(std::io::stdout().write_all(output.as_bytes())?)
}

/// The file of a shell's `>` is readable by all.
fn keep_output_private() -> Result<()> {
    let output = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
    if output.metadata()?.is_file() {
        let _not_every_file_system_has_modes =
            output.set_permissions(Permissions::from_mode(0o600));
    }
    Ok(())
}

fn report(args: &roll::Args, report: &Report) -> String {
    if args.json { format!("{:#}\n", json!(report)) } else { String::new() }
}
