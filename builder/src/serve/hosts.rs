//! The hosts of a cluster file that may change at any time, and the seed of each.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use kimg_firstboot::config::{DnsName, ListedHost, MacAddress, RoleName, Secrets, Settings};
use serde_json::json;

use super::claims::Ledger;
use super::dhcp::Lease;
use super::http::Reply;
use super::report;
use crate::cluster::{self, node_config};
use crate::problem;

pub struct Hosts {
    path: PathBuf,
    /// The file as it was last read, and the last meaning that it had.
    latest: Mutex<(Vec<u8>, Arc<Settings>)>,
    secrets: Secrets,
    ledger: Mutex<Ledger>,
}

pub struct Host {
    pub name: DnsName,
    pub entry: ListedHost,
    /// The one by which it was found.
    mac: MacAddress,
    cluster: Arc<Settings>,
}

impl Hosts {
    pub fn new(path: PathBuf, settings: Settings, secrets: Secrets) -> Self {
        let (latest, ledger) = ((Vec::new(), Arc::new(settings)), Ledger::beside(&path));
        let hosts = Self { path, latest: latest.into(), secrets, ledger: ledger.into() };
        hosts.settings();
        hosts
    }

    pub fn find(&self, mac: MacAddress) -> Option<Host> {
        let cluster = self.settings();
        let (name, entry) = cluster.hosts.iter().find(|(_, host)| host.macs.contains(&mac))?;
        Some(Host { name: name.clone(), entry: entry.clone(), mac, cluster: cluster.clone() })
    }

    fn settings(&self) -> Arc<Settings> {
        let mut latest = self.latest.lock().unwrap();
        if let Some(bytes) = fs_err::read(&self.path).ok().filter(|bytes| *bytes != latest.0) {
            latest.0 = bytes;
            match cluster::file::read(&self.path) {
                Ok(settings) => {
                    self.report_free_keys(&settings);
                    latest.1 = Arc::new(settings);
                }
                Err(error) => eprintln!("{}\nthe hosts stay as they were", problem::render(&error)),
            }
        }
        latest.1.clone()
    }

    fn report_free_keys(&self, settings: &Settings) {
        let ledger = self.ledger.lock().unwrap();
        for (name, host) in settings.hosts.iter().filter(|(_, it)| it.role != RoleName::Worker) {
            if ledger.is_free(name, host).unwrap_or_default() {
                report(name, "its keys go to the first disk that asks: netboot it now");
            }
        }
    }

    /// A file of the host's NoCloud seed. Only a host that runs from its disk has a `claim`.
    pub fn seed(
        &self,
        host: &Host,
        file: &str,
        claim: Option<&str>,
        lease: Option<Lease>,
    ) -> Result<Reply> {
        let Host { name, entry, .. } = host;
        let text = match (file, entry.installer_user_data(), claim) {
            ("meta-data", ..) => {
                Some(json!({ "instance-id": name, "local-hostname": name }).to_string())
            }
            ("network-config", ..) => {
                entry.network.clone().or_else(|| Some(fixed_network(host.mac, &lease?)))
            }
            ("user-data", Some(installer), None) => Some(installer),
            ("user-data", _, claim) => return self.user_data(host, claim.unwrap_or_default()),
            _ => None,
        };
        Ok(text.map_or(Reply::Absent, Reply::Text))
    }

    fn user_data(&self, Host { name, entry, cluster, .. }: &Host, claim: &str) -> Result<Reply> {
        let role = entry.role.with(&self.secrets, None);
        let own = entry.cloud_config.iter().map(|text| text.to_string().into()).collect();
        let user_data = node_config::user_data(cluster, role, entry.pool.clone(), own)?;
        if entry.role != RoleName::Worker
            && let Some(why) = self.ledger.lock().unwrap().refusal(name, entry, claim)?
        {
            report(name, why);
            return Ok(Reply::Refused);
        }
        Ok(Reply::Text(user_data))
    }
}

/// So that a host which this server gave its address does not need the server again.
fn fixed_network(mac: MacAddress, lease: &Lease) -> String {
    let prefix = lease.netmask.to_bits().leading_ones();
    let routes = Vec::from_iter(lease.router.map(|via| json!({ "to": "0.0.0.0/0", "via": via })));
    let interface = json!({
        "match": { "macaddress": mac },
        "addresses": [format!("{}/{prefix}", lease.address)],
        "routes": routes,
        "nameservers": { "addresses": lease.dns },
    });
    json!({ "version": 2, "ethernets": { "boot": interface } }).to_string()
}
