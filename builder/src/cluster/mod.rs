//! `kimg cluster`: the operator's side of a cluster.

pub mod file;
pub mod secrets;
pub mod user_data;

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use kimg_firstboot::config::{Endpoint, NodeConfig, Role, Secrets, Settings, Version};
use kimg_firstboot::kubeconfig::{ADMINS, Kubeconfig};
use kimg_firstboot::pki::{Key, Subject};
use time::format_description::well_known::Rfc3339;
use time::{Duration, OffsetDateTime};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Create the cluster's secrets, beside its file
    Init(Cluster),
    /// Print the cloud-init user-data for the nodes of one role
    UserData {
        #[command(flatten)]
        cluster: Cluster,
        #[arg(long)]
        role: RoleName,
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

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum RoleName {
    ControlPlane,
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
        Command::UserData { cluster, role: RoleName::ControlPlane, found_until } => {
            let (settings, secrets) = cluster.open()?;
            let mut config = control_plane(settings, secrets);
            config.found_until = found_until.unwrap_or(config.found_until);
            if config.found_until <= OffsetDateTime::now_utc() {
                eprintln!(
                    "note: the permit to found this cluster has ended, so a blank node will not \
                     start it; if one should, add --found-until TIME"
                );
            }
            kimg_firstboot::config::user_data::render(&config)?
        }
        Command::Kubeconfig { cluster, user, days, server } => {
            let (mut settings, secrets) = cluster.open()?;
            settings.endpoint = server.or(settings.endpoint);
            kubeconfig(&settings, &secrets, &user, Duration::days(days.into()))?
        }
    };
    Ok(std::io::stdout().write_all(output.as_bytes())?)
}

/// The node config of a control plane, with the permit that came with the secrets.
pub fn control_plane(cluster: Settings, secrets: Secrets) -> NodeConfig {
    let found_until = secrets.permit_end();
    NodeConfig { version: Version, role: Role::ControlPlane, found_until, cluster, secrets }
}

pub fn kubeconfig(
    settings: &Settings,
    secrets: &Secrets,
    user: &str,
    lifetime: Duration,
) -> Result<String> {
    let validity = secrets.validity(OffsetDateTime::now_utc(), lifetime);
    let admin = Subject::client(user).in_group(ADMINS);
    let identity = secrets.ca.issue(&admin, Key::generate()?, validity)?;
    let (cluster, server) = (settings.name.as_str(), &format!("https://{}", settings.endpoint()));
    Ok(Kubeconfig { cluster, server, ca: &secrets.ca.certificate }.embedding(user, &identity))
}
