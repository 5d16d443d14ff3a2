//! Machines that the cluster file knows by their MAC addresses, and the cloud-config that it carries.
//! Hosts are for the operator's tools: no node is told of them.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use serde::{Deserialize, Serialize};

use super::names::stored_as_text;
use super::network::Network;
use super::user_data::{HEADER, UserData};
use super::{DnsName, Invalid, Refusal, RoleName, Settings};

stored_as_text!(MacAddress, CloudConfigText);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct ListedHost {
    pub macs: Vec<MacAddress>,
    #[serde(default)]
    pub role: RoleName,
    pub pool: Option<DnsName>,
    /// For when `kimg serve` is the DHCP server.
    pub address: Option<Ipv4Addr>,
    /// As cloud-config's `install`. Without it, the host runs from memory.
    pub install: Option<BTreeMap<String, String>>,
    /// A network config, as a seed has it.
    pub network: Option<String>,
    pub cloud_config: Option<CloudConfigText>,
}

impl ListedHost {
    /// All that a host is told until it runs from its disk.
    pub fn installer_user_data(&self) -> Option<String> {
        Some(format!("{HEADER}\n{}\n", serde_json::json!({ "install": self.install.as_ref()? })))
    }

    pub fn wipe(&self) -> Option<&str> {
        self.install.as_ref()?.get("wipe").map(String::as_str)
    }

    fn check(&self, cluster: &Settings) -> Result<(), Invalid> {
        let invalid = |key, cause: String, hint| Err(Invalid::new(key, cause, hint));
        if self.macs.is_empty() {
            return invalid(
                "macs",
                "a host needs a MAC address".into(),
                "list those it may boot from",
            );
        }
        if let Some(pool) = self.pool.as_ref().filter(|it| !cluster.pools.contains_key(it.as_str()))
        {
            return invalid("pool", format!("there is no pool `{pool}`"), "add it under `pools`");
        }
        if self.role == RoleName::Etcd && cluster.etcd.is_empty() {
            return invalid(
                "role",
                "the cluster has no etcd nodes".into(),
                "list them under `etcd`",
            );
        }
        if let Some(Err(error)) = self.network.as_ref().map(|text| Network::parse(text.as_bytes()))
        {
            return invalid(
                "network",
                format!("{error:#}"),
                "write a network config, version 1 or 2",
            );
        }
        let hint = "write it like install = { serial = \"S1234\" }, or with a path, wwn or size";
        match self.installer_user_data().map(|text| UserData::parse(text.as_bytes())) {
            None if self.role != RoleName::Worker => {
                invalid("role", "only a worker can run from memory, without `install`".into(), hint)
            }
            Some(Err(error)) => invalid("install", format!("{error:#}"), hint),
            Some(Ok(UserData { refused, .. })) if !refused.is_empty() => {
                invalid("install", refused[0].to_string(), hint)
            }
            _ => Ok(()),
        }
    }
}

impl Settings {
    pub(super) fn check_hosts(&self) -> Result<(), Invalid> {
        let mut owners = BTreeMap::new();
        for (name, host) in &self.hosts {
            let name = name.as_str();
            host.check(self).map_err(|invalid| invalid.within(&["hosts", name]))?;
            let macs = host.macs.iter().map(|mac| ("macs", mac.to_string()));
            for (key, own) in macs.chain(host.address.map(|it| ("address", it.to_string()))) {
                if let Some(other) = owners.insert(own.clone(), name) {
                    let invalid =
                        Invalid::new(key, format!("{other} has {own} too"), "list it once");
                    return Err(invalid.within(&["hosts", name]));
                }
            }
        }
        Ok(())
    }

    /// What its cloud-config and its hosts' network configs ask for in vain.
    pub fn refusals(&self) -> Vec<Refusal> {
        let of_pools = self.pools.values().flat_map(|pool| &pool.cloud_config);
        let of_hosts = self.hosts.values().flat_map(|host| &host.cloud_config);
        let texts = self.cloud_config.iter().chain(of_pools).chain(of_hosts);
        let networks = self.hosts.values().flat_map(|host| &host.network);
        let networks = networks.flat_map(|text| Network::parse(text.as_bytes()));
        let user_data = texts.flat_map(|text| UserData::parse(text.0.as_bytes()));
        user_data.flat_map(|it| it.refused).chain(networks.flat_map(|it| it.refused)).collect()
    }

    /// The cluster's, then that pool's.
    pub fn cloud_configs(&self, pool: &str) -> Vec<CloudConfigText> {
        let of_pool = self.pools.get(pool).and_then(|pool| pool.cloud_config.clone());
        self.cloud_config.clone().into_iter().chain(of_pool).collect()
    }

    /// Less the hosts, and the cloud-config of pools that are not `wanted`.
    pub fn for_pools(&self, wanted: impl Fn(&str) -> bool) -> Self {
        let mut settings = Self { hosts: BTreeMap::new(), ..self.clone() };
        let others = settings.pools.iter_mut().filter(|(name, _)| !wanted(name));
        others.for_each(|(_, pool)| pool.cloud_config = None);
        settings
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String", into = "String")]
pub struct MacAddress(pub [u8; 6]);

impl FromStr for MacAddress {
    type Err = Error;

    /// Labels and switches write them with colons, hyphens, dots or nothing.
    fn from_str(text: &str) -> Result<Self> {
        let bytes = hex::FromHex::from_hex(text.trim().replace([':', '-', '.'], "")).ok();
        bytes.map(Self).with_context(|| format!("`{text}` is not like 52:54:00:12:34:56"))
    }
}

impl fmt::Display for MacAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

/// Valid user-data with no `kimg:` key. A cloud-config may leave out its first line.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String", into = "String")]
pub struct CloudConfigText(String);

impl FromStr for CloudConfigText {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let has_header =
            ["#cloud-", "#!", "## template"].iter().any(|it| text.trim().starts_with(it));
        let text = if has_header { text.to_owned() } else { format!("{HEADER}\n{text}") };
        let parsed = UserData::parse(text.as_bytes()).map_err(|it| anyhow::anyhow!("{it:#}"))?;
        ensure!(
            parsed.kimg.is_none() && parsed.deposited.is_none(),
            "the `kimg:` key is kimg's to write"
        );
        Ok(Self(text))
    }
}

impl fmt::Display for CloudConfigText {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}
