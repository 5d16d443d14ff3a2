//! An address that moves between the machines on a link.

use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, sendto, socket};

use super::Link;
use crate::system;

/// Takes the address until `lifetime` has passed, and tells the neighbours.
pub fn hold(link: &Link, address: Ipv4Addr, lifetime: Duration) -> Result<()> {
    // As a /32, it is never the source of the node's own connections.
    let (range, seconds) = (format!("{address}/32"), lifetime.as_secs().max(1).to_string());
    let ending = ["valid_lft", &seconds, "preferred_lft", &seconds];
    system::run(
        "ip",
        &[&["address", "replace", &range, "dev", &link.interface], &ending[..]].concat(),
    )?;

    let entries = nix::ifaddrs::getifaddrs()?.filter(|it| it.interface_name == link.interface);
    let mut devices = entries.filter_map(|entry| entry.address?.as_link_addr().copied());
    let device = devices.next().context("the interface is gone")?;
    let frame = announcement(device.addr().context("the interface is not Ethernet")?, address);
    let raw = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)?;
    sendto(raw.as_raw_fd(), &frame, &device, MsgFlags::empty())?;
    Ok(())
}

/// RFC 5227's: an ARP request, to everyone, from the address for itself.
fn announcement(mac: [u8; 6], address: Ipv4Addr) -> Vec<u8> {
    const ARP_REQUEST_FOR_IPV4: &[u8] = b"\x08\x06\x00\x01\x08\x00\x06\x04\x00\x01";
    let address = address.octets();
    [&[0xff; 6][..], &mac, ARP_REQUEST_FOR_IPV4, &mac, &address, &[0; 6], &address].concat()
}
