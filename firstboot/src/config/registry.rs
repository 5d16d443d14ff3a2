//! How nodes reach the registries of images that are not baked.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Endpoint, Invalid};

/// The name of the entry whose mirrors serve every registry.
pub const EVERY_REGISTRY: &str = "*";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Registry {
    /// Tried in order, before the registry itself.
    pub mirrors: Vec<Mirror>,
    /// In PEM: what to trust for this host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub username: Option<String>,
    /// The operator's variable that holds the password, which thus stays out of the cluster file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password_variable: Option<String>,
}

impl Registry {
    pub(super) fn check(&self, name: &str) -> Result<(), Invalid> {
        if name == EVERY_REGISTRY {
            if *self == (Self { mirrors: self.mirrors.clone(), ..Self::default() }) {
                return Ok(());
            }
            let hint = "give a CA or a login in an entry for the host that needs it";
            return Err(Invalid::new(name, "`*` takes only `mirrors`".into(), hint));
        }
        if !is_host(name) {
            let hint = "name it as images do, in lower case: docker.io, registry.example.org:5000";
            return Err(Invalid::new(name, format!("`{name}` is not a registry's host"), hint));
        }
        if self.username.is_some() != self.password_variable.is_some() {
            let hint = "give both `username` and `password_variable`, or neither";
            return Err(Invalid::new(name, "this is half a login".into(), hint));
        }
        let is_certificate =
            |pem: &String| pem.contains("BEGIN CERTIFICATE") && !pem.contains("KEY-");
        if !self.ca.iter().all(is_certificate) {
            let hint = "paste the CA's certificate, in PEM and without its key";
            return Err(
                Invalid::new("ca", "this is not a certificate".into(), hint).within(&[name])
            );
        }
        Ok(())
    }
}

fn is_host(text: &str) -> bool {
    text.parse::<Endpoint>().is_ok()
        && !text.contains(|c: char| c.is_whitespace() || c.is_uppercase())
}

/// `http[s]://HOST[:PORT][/PATH]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
pub struct Mirror(String);

impl Mirror {
    pub fn url(&self) -> &str {
        &self.0
    }

    pub fn host(&self) -> &str {
        self.0.split('/').nth(2).unwrap_or_default()
    }

    /// Whether the URL is the API's root, as with a project of Harbor's, and not what precedes it.
    pub fn has_api_root(&self) -> bool {
        self.0.split('/').skip(3).any(|part| part == "v2")
    }
}

impl TryFrom<String> for Mirror {
    type Error = &'static str;

    fn try_from(url: String) -> Result<Self, Self::Error> {
        let mirror = Self(url.trim().trim_end_matches('/').into());
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:/".contains(c);
        let is_url = ["https://", "http://"].iter().any(|scheme| mirror.0.starts_with(scheme))
            && mirror.0.chars().all(is_plain)
            && is_host(mirror.host());
        is_url.then_some(mirror).ok_or("a mirror is a URL like https://mirror.example.org:5000")
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Password(pub String);

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Password(hidden)")
    }
}
