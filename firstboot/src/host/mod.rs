//! The machine: its name and address here, and in the modules all else that metadata sets.

mod accounts;
pub mod address;
pub mod clock;
pub mod disks;
mod files;
mod firewall;
mod identity;
mod mounts;
pub mod network;
mod once;
pub mod resolver;
mod scripts;
mod set_up;
mod volumes;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use anyhow::{Context, Result};
use ipnet::Ipv6Net;
use kimg_firstboot::config::{API_PORT, DnsName, Host};

use crate::step::Poll;
use crate::system::{self, PUBLIC};
pub use set_up::set_up;

/// The one address that etcd, the API server and the kubelet all use.
#[derive(Clone, Debug)]
pub struct Link {
    pub interface: String,
    pub address: Ipv4Addr,
    /// In a dual-stack cluster, the same interface's other address.
    pub address6: Option<Ipv6Addr>,
}

impl Link {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> + use<> {
        [self.address.into()].into_iter().chain(self.address6.map(IpAddr::V6))
    }

    /// Adds an IPv6 address that is ready for use: a fixed one if there is any, never a temporary.
    pub fn with_ipv6(&self) -> Result<Poll<Self>> {
        let query = "-6 -oneline address show scope global -tentative -deprecated -temporary dev";
        let query: Vec<_> = query.split(' ').chain([self.interface.as_str()]).collect();
        let ranked = |line: &str| {
            let range = line.split_whitespace().nth(3)?.parse::<Ipv6Net>().ok()?;
            Some((line.contains(" dynamic "), range.addr()))
        };
        Ok(match system::run("ip", &query)?.lines().filter_map(ranked).min() {
            Some((_, address)) => Poll::Ready(Self { address6: Some(address), ..self.clone() }),
            None => Poll::Pending(format!("an IPv6 address on {}", self.interface)),
        })
    }
}

/// A name for a machine that metadata gives none: unique, and the same at every boot.
pub fn default_name() -> Result<DnsName> {
    let id = fs_err::read_to_string("/etc/machine-id")?;
    format!("node-{}", id.get(..8).context("/etc/machine-id is empty")?).parse()
}

pub fn boot_id() -> Result<String> {
    Ok(fs_err::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into())
}

/// systemd-resolved answers for this name by itself, so `/etc/hosts` can stay the image's.
fn set_name(name: &DnsName) -> Result<()> {
    nix::unistd::sethostname(name.as_str()).context("cannot set the host name")?;
    system::write("/etc/hostname", format!("{name}\n"), PUBLIC)
}

fn links() -> Result<Vec<Link>> {
    let links = nix::ifaddrs::getifaddrs()?.filter_map(|entry| {
        let address = entry.address?.as_sockaddr_in()?.ip();
        let link = Link { interface: entry.interface_name, address, address6: None };
        (!address.is_loopback()).then_some(link)
    });
    Ok(links.collect())
}

fn lacking<T>(what: &str, hosts: &[Host], links: &[Link]) -> Poll<T> {
    let hosts: Vec<_> = hosts.iter().map(Host::to_string).collect();
    let own: Vec<_> = links.iter().map(|link| link.address).collect();
    Poll::Pending(format!("{what} {}; this machine has {own:?}", hosts.join(", ")))
}

/// Finds which of `hosts` this machine is.
pub fn find_among(hosts: &[Host]) -> Result<Poll<(Link, Host)>> {
    let links = links()?;
    let found = hosts.iter().find_map(|host| {
        let addresses = resolve(host);
        Some((links.iter().find(|link| addresses.contains(&link.address))?.clone(), host.clone()))
    });
    Ok(found.map_or_else(|| lacking("an address among", hosts, &links), Poll::Ready))
}

/// Finds the address from which this machine reaches `hosts`.
pub fn find_towards(hosts: &[Host]) -> Result<Poll<Link>> {
    let links = links()?;
    let found = hosts.iter().flat_map(resolve).find_map(|address| {
        // Connecting a datagram socket picks a route, and sends nothing.
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
        let source = socket.connect((address, API_PORT)).and_then(|()| socket.local_addr()).ok()?;
        links.iter().find(|link| IpAddr::V4(link.address) == source.ip()).cloned()
    });
    Ok(found.map_or_else(|| lacking("a route to", hosts, &links), Poll::Ready))
}

pub fn resolve(host: &Host) -> Vec<Ipv4Addr> {
    let only_v4 = |address| if let IpAddr::V4(address) = address { Some(address) } else { None };
    system::look_up(&host.to_string()).into_iter().filter_map(only_v4).collect()
}
