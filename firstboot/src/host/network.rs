//! Hands the network config to systemd-networkd.

use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use kimg_firstboot::config::network::{FILE_PREFIX, Network};

use crate::step::{Poll, Step};
use crate::system::{self, PUBLIC};

/// Here they last, so later boots never start with DHCP.
const FOLDER: &str = "/etc/systemd/network";

/// A file of this name hides the image's, which runs DHCP on every interface.
const DEFAULT_DHCP: &str = "89-kimg-dhcp.network";
const NO_DEFAULT: &str = "# The metadata has a network config.\n[Match]\nName=!*\n";

const PATIENCE: Duration = Duration::from_secs(60);

pub fn apply(network: &Network) -> Result<()> {
    let mut files = network.networkd_files();
    if !network.is_empty() {
        files.insert(DEFAULT_DHCP.into(), NO_DEFAULT.into());
    }
    let mut needs_reload = !files.is_empty();
    for entry in std::fs::read_dir(FOLDER).into_iter().flatten() {
        let (name, path) = entry.map(|it| (it.file_name().display().to_string(), it.path()))?;
        let is_ours = name.starts_with(FILE_PREFIX)
            || name == DEFAULT_DHCP && fs_err::read(&path)? == NO_DEFAULT.as_bytes();
        if is_ours && !files.contains_key(&name) {
            fs_err::remove_file(path)?;
            needs_reload = true;
        }
    }
    for (name, text) in &files {
        let path = Path::new(FOLDER).join(name);
        // networkd takes a link down and up again if its file is merely newer.
        if system::read_if_present(&path)?.as_deref() != Some(text.as_bytes()) {
            system::write_durably(path, text, PUBLIC)?;
        }
    }
    if files.keys().any(|name| name.ends_with(".link")) && !system::in_container() {
        system::run("udevadm", &["control", "--reload"])?;
        system::run("udevadm", &["trigger", "--action=add", "--subsystem-match=net", "--settle"])?;
    }
    if needs_reload {
        system::run("systemctl", &["reload-or-restart", "systemd-networkd.service"])?;
    }
    Ok(())
}

/// Waits for every fixed address, or for any at all. One cable out must not keep a node down.
pub fn await_addresses(step: &Step, network: &Network) -> Result<()> {
    let began = Instant::now();
    step.wait(|| {
        let own = own_addresses()?;
        let awaited = match network.required_addresses().find(|address| !own.contains(address)) {
            Some(address) => format!("the address {address}"),
            None if own.is_empty() => "a network address".into(),
            None => return Ok(Poll::Ready(())),
        };
        if began.elapsed() < PATIENCE {
            return Ok(Poll::Pending(awaited));
        }
        step.note(&format!("going on without {awaited}"));
        Ok(Poll::Ready(()))
    })
}

fn own_addresses() -> Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|it| it.ip()).filter(|it| !it.is_link_local());
        let v6 =
            address.as_sockaddr_in6().map(|it| it.ip()).filter(|it| !it.is_unicast_link_local());
        v4.map(IpAddr::V4).or(v6.map(IpAddr::V6))
    });
    Ok(addresses.filter(|address| !address.is_loopback()).collect())
}
