//! The programs that the agent configures, and the user's flags for them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Invalid;

/// The agent must know where etcd's data is, who its members are, and where the API answers.
const RESERVED_BY_ETCD: [&str; 8] = [
    "config-file",
    "data-dir",
    "force-new-cluster",
    "initial-cluster",
    "initial-cluster-state",
    "initial-cluster-token",
    "name",
    "wal-dir",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Component {
    Containerd,
    Etcd,
    EtcdEvents,
    KubeApiserver,
    KubeControllerManager,
    KubeScheduler,
    Kubelet,
    KubeProxy,
    KubeRouter,
}

impl Component {
    /// Those that run as a systemd unit of the same name. kube-router is a pod.
    pub const SERVICES: [Self; 8] = [
        Self::Containerd,
        Self::Etcd,
        Self::EtcdEvents,
        Self::KubeApiserver,
        Self::KubeControllerManager,
        Self::KubeScheduler,
        Self::Kubelet,
        Self::KubeProxy,
    ];

    pub fn program(self) -> String {
        if self == Self::EtcdEvents { Self::Etcd } else { self }.to_string()
    }

    fn reserved_flags(self) -> &'static [&'static str] {
        match self {
            Self::Etcd | Self::EtcdEvents => &RESERVED_BY_ETCD,
            Self::KubeApiserver => &["bind-address", "secure-port"],
            Self::KubeRouter => &["health-addr", "health-port"],
            _ => &[],
        }
    }
}

impl fmt::Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// An etcd cluster. Each is founded and joined by itself, by the same rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Store {
    Main,
    Events,
}

impl Store {
    pub fn component(self) -> Component {
        match self {
            Self::Main => Component::Etcd,
            Self::Events => Component::EtcdEvents,
        }
    }
}

/// Values of command-line flags, by their names without the dashes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(from = "BTreeMap<String, FlagValue>")]
pub struct Flags(pub BTreeMap<String, String>);

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(untagged, expecting = "a flag's value must be text, a whole number, true or false")]
enum FlagValue {
    Text(String),
    Number(i64),
    Switch(bool),
}

impl Flags {
    pub(super) fn check(&self, component: Component) -> Result<(), Invalid> {
        for (name, value) in &self.0 {
            let is_name = name.starts_with(|c: char| c.is_ascii_lowercase())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
            if component.reserved_flags().contains(&name.as_str()) {
                let cause = format!("the agent relies on {component}'s `{name}` as it is");
                return Err(Invalid::new(name, cause, "leave that flag out"));
            }
            if !is_name || value.contains('\0') {
                let hint = "write a flag as `name = \"value\"`, without its dashes";
                let cause = format!("`{name}` cannot be passed as a flag");
                return Err(Invalid::new(name, cause, hint));
            }
        }
        Ok(())
    }
}

impl From<BTreeMap<String, FlagValue>> for Flags {
    fn from(flags: BTreeMap<String, FlagValue>) -> Self {
        let as_text = |(name, value)| match value {
            FlagValue::Text(text) => (name, text),
            FlagValue::Number(number) => (name, number.to_string()),
            FlagValue::Switch(on) => (name, on.to_string()),
        };
        Self(flags.into_iter().map(as_text).collect())
    }
}
