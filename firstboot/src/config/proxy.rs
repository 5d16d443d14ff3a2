//! The HTTP proxy through which nodes pull images.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Endpoint, Invalid, Settings};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    pub url: String,
    /// Domains, addresses and ranges to reach directly, besides the cluster's own.
    #[serde(default)]
    pub except: Vec<String>,
}

impl Proxy {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        let server = self.url.strip_prefix("http://").or(self.url.strip_prefix("https://"));
        let is_server =
            |it: &str| it.trim() == it && it.trim_end_matches('/').parse::<Endpoint>().is_ok();
        if !server.is_some_and(is_server) {
            let hint = "write it like http://proxy.example.org:3128, with no password";
            return Err(Invalid::new("url", "this is not a proxy's URL".into(), hint));
        }
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-.:/*".contains(c);
        let Some(entry) = self.except.iter().find(|entry| !entry.chars().all(is_plain)) else {
            return Ok(());
        };
        let cause = format!("`{entry}` is not a domain, an address or a range");
        Err(Invalid::new("except", cause, "give each its own entry"))
    }

    pub fn environment(&self, cluster: &Settings) -> BTreeMap<String, String> {
        let mut direct = ["localhost", "127.0.0.0/8", ".svc"].map(String::from).to_vec();
        direct.extend([cluster.list_ranges(|it| it.pods), cluster.list_ranges(|it| it.services)]);
        direct.extend([format!(".{}", cluster.dns_domain), cluster.endpoint().host.to_string()]);
        direct.extend(cluster.control_plane.iter().map(ToString::to_string));
        direct.extend(self.except.iter().cloned());
        let variables = [
            ("HTTP_PROXY", &self.url),
            ("HTTPS_PROXY", &self.url),
            ("NO_PROXY", &direct.join(",")),
        ];
        variables.map(|(name, value)| (name.into(), value.clone())).into()
    }
}
