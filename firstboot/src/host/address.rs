//! Addresses that come and go.

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc::{RTMGRP_IPV4_IFADDR, RTMGRP_IPV6_IFADDR};
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, sendto,
    socket,
};

use super::Link;
use crate::system;

/// The kernel's news of this machine's addresses.
pub struct Changes(OwnedFd);

impl Changes {
    pub fn follow() -> Result<Self> {
        let (family, protocol) = (AddressFamily::Netlink, SockProtocol::NetlinkRoute);
        let news = socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
        let groups = (RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR) as u32;
        bind(news.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        Ok(Self(news))
    }

    /// A burst of changes counts as one.
    pub fn await_next(&self) -> Result<()> {
        let discard = |flags| match recv(self.0.as_raw_fd(), &mut [0], flags) {
            // More came than the kernel would keep.
            Err(Errno::ENOBUFS) => Ok(0),
            outcome => outcome,
        };
        discard(MsgFlags::empty())?;
        std::thread::sleep(Duration::from_secs(2));
        while discard(MsgFlags::MSG_DONTWAIT).is_ok() {}
        Ok(())
    }
}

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
