//! `kimg cluster`: the operator's side of a cluster.

mod agents;
pub mod file;
mod found;
pub mod node_config;
pub mod secrets;
mod status;
pub mod user_data;

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::{Component, DnsName, Endpoint, Host, RoleName, Secrets, Settings};
use kimg_firstboot::kubeconfig::{ADMINS, Kubeconfig};
use kimg_firstboot::pki::{Key, Subject};
use kimg_firstboot::remote::Request;
use time::format_description::well_known::Rfc3339;
use time::{Duration, OffsetDateTime};

use self::agents::Agents;
pub use self::status::printable;
use crate::problem::Problem;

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
    /// Let blank nodes found an empty cluster, after their own permit has ended
    Found {
        #[command(flatten)]
        remote: Remote,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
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
    },
}

#[derive(Debug, clap::Args)]
pub struct Cluster {
    #[arg(value_name = "CLUSTER.toml")]
    file: PathBuf,
    /// A shell command that prints the secrets, such as `sops -d cluster.secrets.enc`
    #[arg(long, env = "KIMG_SECRETS_COMMAND", value_name = "COMMAND")]
    secrets_command: Option<String>,
}

impl Cluster {
    fn open(&self) -> Result<(Settings, Secrets)> {
        Ok((file::read(&self.file)?, secrets::load(&self.file, self.secrets_command.as_deref())?))
    }
}

#[derive(Debug, clap::Args)]
pub struct Remote {
    #[command(flatten)]
    cluster: Cluster,
    /// Reach the nodes through this SOCKS 5 proxy, such as `ssh -D` makes
    #[arg(long, env = "KIMG_SOCKS", value_name = "ADDRESS:PORT")]
    socks: Option<SocketAddr>,
}

impl Remote {
    fn agents(&self) -> Result<Agents> {
        let (settings, secrets) = self.cluster.open()?;
        Agents::new(settings, &secrets, self.socks)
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
    let output = match command {
        Command::Init(cluster) => {
            file::read(&cluster.file)?;
            return secrets::init(&cluster.file, cluster.secrets_command.as_deref());
        }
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
            let role = role.with(&secrets, found_until);
            let user_data = node_config::user_data(&settings, role, pool, Vec::new())?;
            node_config::check_size(&user_data).map(|()| user_data)?
        }
        Command::Kubeconfig { cluster, user, days, server } => {
            let (mut settings, secrets) = cluster.open()?;
            settings.endpoint = server.or(settings.endpoint);
            kubeconfig(&settings, &secrets, &user, Duration::days(days.into()))?
        }
        Command::Found { remote, yes } => return found::run(&remote.agents()?, yes),
        Command::Status { remote, node, json } => return report(&remote.agents()?, &node, json),
        Command::Logs { remote, node, component, lines } => {
            logs(&remote.agents()?, node, &Request::Logs { component, lines })?
        }
    };
    Ok(std::io::stdout().write_all(output.as_bytes())?)
}

fn report(agents: &Agents, more: &[Host], as_json: bool) -> Result<()> {
    let rows = status::survey(agents, more);
    let text =
        if as_json { format!("{:#}\n", serde_json::json!(rows)) } else { status::table(&rows) };
    std::io::stdout().write_all(text.as_bytes())?;
    let troubled = rows.iter().filter(|row| row.trouble.is_some()).count();
    let problem = Problem::new(format!("not healthy: {troubled} of {} nodes", rows.len()));
    ensure!(troubled == 0, problem.hint("`kimg cluster logs` shows a node's side of it"));
    Ok(())
}

fn logs(agents: &Agents, mut node: Host, request: &Request) -> Result<String> {
    if matches!(node, Host::Name(_)) && !agents.is_listed(&node) {
        let mut rows = status::survey(agents, &[]).into_iter();
        node = rows.find(|row| row.name == Some(node.to_string())).map_or(node, |row| row.host);
    }
    let text: String = agents.ask(&node, request).with_context(|| node.to_string())?;
    Ok(text.lines().map(|line| status::printable(line) + "\n").collect())
}

pub fn kubeconfig(
    settings: &Settings,
    secrets: &Secrets,
    user: &str,
    lifetime: Duration,
) -> Result<String> {
    let validity = secrets.created.validity(OffsetDateTime::now_utc(), lifetime);
    let admin = Subject::client(user).in_group(ADMINS);
    let identity = secrets.ca.issue(&admin, Key::generate()?, validity)?;
    let (cluster, server) = (settings.name.as_str(), format!("https://{}", settings.endpoint()));
    Ok(Kubeconfig { cluster, server, ca: &secrets.ca.certificate }.embedding(user, &identity))
}
