//! What can be asked of an agent, and what it says.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use time::OffsetDateTime;

use crate::addon::State;
use crate::config::{Component, DnsName, Edition, Host, Span, Store, WorkerAuthorities};
use crate::image::delta::Piece;
use crate::image::{Image, ImageId, Update};
use crate::standing::{Nonce, Standing};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Gives an `Option<Peer>`.
    Peer(Store),
    /// Gives a [`Status`].
    Status,
    /// Gives the text of a component's journal, or of the agent's.
    Logs {
        component: Option<Component>,
        lines: u32,
    },
    /// Gives the journal of the last image that failed its trial.
    FailedBoot,
    /// Gives a [`Current`]. Keys go only to those who hold the agents' CA.
    Edition,
    /// Takes or renews the cluster's lock for this long. Gives who has it, if another does.
    Lock {
        holder: String,
        seconds: u32,
    },
    /// Gives the API server's status code and object.
    Api {
        method: String,
        path: String,
        body: Value,
    },
    /// Lets the blank node that has this nonce found a cluster.
    Permit(Nonce),
    /// With a `trial`, the node goes back after that long, unless it is told to keep the edition.
    Configure {
        edition: Box<Edition>,
        trial: Option<Span>,
    },
    /// Gives a [`Verdict`] on the edition that has this digest.
    KeepEdition(String),
    /// Writes every Secret again, under the first encryption key.
    RewriteSecrets,
    /// Gives the salt of the running image, if it can lend blocks, and then their marks.
    Holdings,
    /// Builds an image in the spare slot. The blocks that are sent follow, deflated.
    Stage {
        update: Box<Update>,
        pieces: Vec<Piece>,
    },
    Reboot(Option<Attempt>),
    /// Takes a backup, and gives its name. If asked to, it then sends it.
    Backup {
        send: bool,
    },
    /// Gives the names of those that the node has, the oldest first.
    Backups,
    SendBackup(String),
    /// Starts the cluster anew from the snapshot that follows or, if none does, from its own data.
    Restore {
        generation: u64,
    },
    Defragment,
    RemoveMember(Host),
    /// etcd is stopped only once its member is removed, which may need its vote.
    Retire {
        stop_etcd: bool,
    },
    Reset,
}

impl Request {
    /// The name of a request that is worth a line in the journal. These may also take minutes.
    pub fn deed(&self) -> Option<&'static str> {
        Some(match self {
            Self::Permit(_) => "permit founding",
            Self::Configure { .. } => "change settings",
            Self::RewriteSecrets => "rewrite Secrets",
            Self::Stage { .. } => "stage an image",
            Self::Reboot(_) => "reboot",
            Self::Backup { .. } => "take a backup",
            Self::SendBackup(_) => "send a backup",
            Self::Restore { .. } => "restore",
            Self::Defragment => "defragment",
            Self::RemoveMember(_) => "remove a member",
            Self::Retire { .. } => "retire",
            Self::Reset => "reset",
            _ => return None,
        })
    }
}

/// One boot of the image in the spare slot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub image: ImageId,
    /// How long it has to become healthy.
    pub patience: Span,
    /// Once its etcd has started, the last image's could not read the data.
    pub is_one_way: bool,
    pub is_rollback: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Kept,
    Pending(String),
    Reverted(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Current {
    pub edition: Edition,
    /// An etcd node has none.
    pub worker_authorities: Option<WorkerAuthorities>,
}

/// What a control plane or an etcd node tells the others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub seat: Host,
    pub name: DnsName,
    pub standing: Standing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub name: DnsName,
    pub pool: String,
    pub boot_id: String,
    pub standing: Option<Standing>,
    /// What the node waits for or has failed at. A healthy one has nothing here.
    pub trouble: Option<String>,
    pub is_retired: bool,
    /// Whether, being retired, it runs no pod any more.
    #[serde(default)]
    pub has_stopped: bool,
    /// What its metadata asked for in vain.
    pub refusals: Vec<String>,
    /// The image's files that local writes hid, as of this boot.
    pub overridden: Vec<String>,
    /// From a control plane: the cluster's nodes, as it last saw them in the API.
    pub nodes: Vec<KnownNode>,
    pub revision: u32,
    /// The digests of its settings, and of its keys or token. An edition on trial has none.
    pub digests: Option<[String; 2]>,
    pub slots: Slots,
    pub etcd: Option<Etcd>,
    #[serde(with = "time::serde::rfc3339::option")]
    pub certificates_end: Option<OffsetDateTime>,
    #[serde(with = "time::serde::rfc3339::option")]
    pub last_backup: Option<OffsetDateTime>,
    pub backup_trouble: Option<String>,
    /// From a control plane that has seen to them under its present settings.
    pub addons: Option<BTreeMap<String, State>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Slots {
    pub running: Image,
    /// `a` or `b`.
    pub slot: Option<char>,
    /// The spare slot's bytes. A node that runs from memory has none.
    pub room: Option<u64>,
    pub spare: Option<Image>,
    /// Whether the spare is what it ran before its last upgrade.
    pub can_go_back: bool,
    pub is_on_trial: bool,
    pub failed: BTreeSet<ImageId>,
}

/// As its own member sees the main store.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Etcd {
    /// In each store.
    pub is_healthy: bool,
    pub voters: Vec<Host>,
    /// The version that the data is in.
    pub cluster_version: String,
    pub revision: u64,
    pub bytes: u64,
    pub bytes_in_use: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownNode {
    pub name: String,
    pub address: Option<Ipv4Addr>,
    pub is_control_plane: bool,
    pub is_ready: bool,
}
