//! Add-ons, as an image holds them.

pub mod placeholder;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Holds [`INDEX`], and each add-on's objects as `NAME.objects.json`.
pub const FOLDER: &str = "/usr/lib/kimg/addons";
pub const INDEX: &str = "/usr/lib/kimg/addons/index.json";

/// The `apiVersion` of objects that stand for a Secret that control planes make.
pub const OWN_API: &str = "kimg/v1";

/// The placeholders that need no declaring, besides `image.NAME`.
pub const BUILT_IN: [&str; 14] = [
    "api_host",
    "api_port",
    "cluster",
    "dns_domain",
    "dns_forward",
    "dns_replicas",
    "dns_service",
    "fleet",
    "is_first",
    "item",
    "kube_router_flags",
    "peers",
    "pod_range",
    "service_range",
];

pub fn objects_path(addon: &str) -> String {
    format!("{FOLDER}/{addon}.objects.json")
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Index {
    /// The digests of the pod network's add-ons, and of the rest.
    pub sets: [String; 2],
    /// Each comes after those that it waits for.
    pub addons: Vec<Addon>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Addon {
    pub name: String,
    pub namespace: String,
    pub after: Vec<String>,
    pub is_network: bool,
    pub is_enabled: bool,
    pub parameters: BTreeMap<String, Parameter>,
    /// The `NAME` of each `${kimg.image.NAME}`.
    pub needs_images: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Parameter {
    pub r#type: Type,
    #[serde(default)]
    pub default: Option<Value>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Type {
    Text,
    Integer,
    Boolean,
    List,
}

impl Type {
    pub fn admits(self, value: &Value) -> bool {
        match self {
            Self::Text => value.is_string(),
            Self::Integer => value.is_i64(),
            Self::Boolean => value.is_boolean(),
            Self::List => value.as_array().is_some_and(|items| items.iter().all(Value::is_string)),
        }
    }

    pub fn described(self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::Integer => "a whole number",
            Self::Boolean => "true or false",
            Self::List => "a list of texts",
        }
    }
}

/// From the best to the worst.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Ready,
    /// The cluster has another image's set, for as long as these nodes do.
    Held(Vec<String>),
    Waiting(String),
    Failed(String),
}

/// Like `Deployment web`.
pub fn title(object: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or("?").to_owned();
    format!("{} {}", text(&object["kind"]), text(&object["metadata"]["name"]))
}
