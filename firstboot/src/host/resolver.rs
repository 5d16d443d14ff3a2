//! systemd-resolved, which answers the machine's own programs.

use anyhow::Result;
use kimg_firstboot::config::Settings;

use crate::system::{self, PUBLIC};

const UPSTREAM: &str = "/run/systemd/resolve/resolv.conf";
const DROP_IN: &str = "/run/systemd/resolved.conf.d/kimg-cluster.conf";

/// Cluster DNS listens here too. A server at any port but 53 is left out of [`UPSTREAM`], to which
/// CoreDNS forwards, and so it never forwards to itself.
const PORT_FOR_HOSTS: u16 = 1053;

/// Whether the network gave this machine a DNS server.
pub fn has_upstream() -> Result<bool> {
    let file = system::read_if_present(UPSTREAM)?.unwrap_or_default();
    Ok(file.split(|&byte| byte == b'\n').any(|line| line.starts_with(b"nameserver")))
}

pub fn use_cluster_dns(cluster: &Settings) -> Result<()> {
    let (server, domain) = (cluster.dns_service(), &cluster.dns_domain);
    let settings = format!("[Resolve]\nDNS={server}:{PORT_FOR_HOSTS}\nDomains=~{domain}\n");
    system::write(DROP_IN, settings, PUBLIC)?;
    system::run("systemctl", &["reload-or-restart", "systemd-resolved.service"]).map(drop)
}
