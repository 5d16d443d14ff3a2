//! DHCP, as far as netbooting needs it: RFC 2131 and 2132, and what PXE and UEFI add.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};

use kimg_firstboot::config::MacAddress;

use crate::format::pxe::Part;

pub const SERVER_PORT: u16 = 67;
const CLIENT_PORT: u16 = 68;
/// Where PXE firmware asks a proxy again, once it has an address.
pub const PROXY_PORT: u16 = 4011;

const COOKIE: [u8; 4] = [99, 130, 83, 99];
const HEADER: usize = 236;
const FILE: usize = 108;

const DISCOVER: u8 = 1;
const OFFER: u8 = 2;
const REQUEST: u8 = 3;
const ACK: u8 = 5;
const NAK: u8 = 6;

mod option {
    pub const PAD: u8 = 0;
    pub const NETMASK: u8 = 1;
    pub const ROUTER: u8 = 3;
    pub const DNS: u8 = 6;
    pub const WANTED_ADDRESS: u8 = 50;
    pub const LEASE: u8 = 51;
    pub const KIND: u8 = 53;
    pub const SERVER: u8 = 54;
    pub const VENDOR: u8 = 60;
    pub const FILE: u8 = 67;
    pub const USER_CLASS: u8 = 77;
    pub const ARCHITECTURE: u8 = 93;
    pub const MACHINE_ID: u8 = 97;
    pub const IPXE: u8 = 175;
    pub const END: u8 = 255;
}

pub struct Request<'a> {
    header: &'a [u8; HEADER],
    options: BTreeMap<u8, &'a [u8]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    Bios,
    Uefi,
    UefiHttp,
    Ipxe,
    /// Firmware for which there is no loader.
    Foreign,
    /// It wants only an address.
    System,
}

/// This server, and what it knows of the machine that asks.
pub struct Terms<'a> {
    pub server: Ipv4Addr,
    /// `http://ADDRESS:PORT`.
    pub web: &'a str,
    /// `None` where addresses are another server's to give.
    pub lease: Option<Lease<'a>>,
}

pub struct Lease<'a> {
    pub address: Ipv4Addr,
    pub netmask: Ipv4Addr,
    pub router: Option<Ipv4Addr>,
    pub dns: &'a [Ipv4Addr],
}

impl<'a> Request<'a> {
    pub fn parse(packet: &'a [u8]) -> Option<Self> {
        const FROM_ETHERNET_CLIENT: [u8; 3] = [1, 1, 6];
        let (header, rest) = packet.split_first_chunk::<HEADER>()?;
        let mut rest =
            rest.strip_prefix(&COOKIE).filter(|_| header[..3] == FROM_ETHERNET_CLIENT)?;
        let mut options = BTreeMap::new();
        loop {
            rest = match rest {
                [] | [option::END, ..] => return Some(Self { header, options }),
                [option::PAD, rest @ ..] => rest,
                [code, len, rest @ ..] => {
                    let (value, rest) = rest.split_at_checked((*len).into())?;
                    options.insert(*code, value);
                    rest
                }
                [_] => return None,
            };
        }
    }

    pub fn mac(&self) -> MacAddress {
        MacAddress(std::array::from_fn(|index| self.header[28 + index]))
    }

    fn option(&self, code: u8) -> &[u8] {
        self.options.get(&code).copied().unwrap_or_default()
    }

    fn address_at(&self, offset: usize) -> Option<Ipv4Addr> {
        let address = Ipv4Addr::from(std::array::from_fn::<_, 4, _>(|it| self.header[offset + it]));
        (!address.is_unspecified()).then_some(address)
    }

    pub fn is_discovery(&self) -> bool {
        self.option(option::KIND) == [DISCOVER]
    }

    pub fn client(&self) -> Client {
        let vendor = self.option(option::VENDOR);
        if !vendor.starts_with(b"PXEClient") && !vendor.starts_with(b"HTTPClient") {
            return Client::System;
        }
        match self.option(option::ARCHITECTURE) {
            _ if self.option(option::USER_CLASS).ends_with(b"iPXE") => Client::Ipxe,
            [] | [0, 0, ..] => Client::Bios,
            [0, 7 | 9, ..] => Client::Uefi,
            [0, 16, ..] => Client::UefiHttp,
            _ => Client::Foreign,
        }
    }

    /// The answer, if there is to be one, to a request that came in at `port`.
    pub fn answer(&self, port: u16, terms: &Terms) -> Option<Vec<u8>> {
        let server = terms.server.octets();
        let lease = terms.lease.as_ref().filter(|_| port == SERVER_PORT);
        let boot = self.boot_file(terms.web);
        let is_for_us = [&[][..], &server].contains(&self.option(option::SERVER));
        let kind = match (self.option(option::KIND), lease) {
            ([DISCOVER], Some(_)) => OFFER,
            ([DISCOVER], None) if boot.is_some() && port == SERVER_PORT => OFFER,
            ([REQUEST], None) if boot.is_some() && port == PROXY_PORT => ACK,
            ([REQUEST], Some(lease)) if is_for_us => {
                let is_wanted = self.option(option::WANTED_ADDRESS) == lease.address.octets();
                if is_wanted || self.address_at(12) == Some(lease.address) { ACK } else { NAK }
            }
            _ => return None,
        };

        // The transaction, the flags, the relay and the hardware address are echoed.
        let mut reply = self.header[..44].to_vec();
        (reply[0], reply[3]) = (2, 0);
        reply[16..24].fill(0);
        reply.resize(HEADER, 0);
        let mut options = vec![(option::KIND, vec![kind]), (option::SERVER, server.into())];
        if let Some(lease) = lease.filter(|_| kind != NAK) {
            reply[16..20].copy_from_slice(&lease.address.octets());
            options.extend([
                (option::LEASE, u32::MAX.to_be_bytes().into()),
                (option::NETMASK, lease.netmask.octets().into()),
                (option::ROUTER, lease.router.iter().flat_map(Ipv4Addr::octets).collect()),
                (option::DNS, lease.dns.iter().take(8).flat_map(Ipv4Addr::octets).collect()),
            ]);
        }
        if let Some((vendor, file)) = boot.filter(|_| kind != NAK) {
            reply[20..24].copy_from_slice(&server);
            reply[FILE..][..file.len()].copy_from_slice(file.as_bytes());
            options.extend([
                (option::VENDOR, vendor.into()),
                (option::MACHINE_ID, self.option(option::MACHINE_ID).into()),
                (option::FILE, (file + "\0").into()),
            ]);
            // At equal priority, iPXE would take a boot file that the site's server names.
            options.extend((self.client() == Client::Ipxe).then(|| (option::IPXE, vec![1, 1, 1])));
        }
        reply.extend(COOKIE);
        for (code, value) in options.into_iter().filter(|(_, value)| !value.is_empty()) {
            reply.extend([code, value.len() as u8].into_iter().chain(value));
        }
        reply.push(option::END);
        // Some clients take nothing shorter than a BOOTP message.
        reply.resize(reply.len().max(300), 0);
        Some(reply)
    }

    fn boot_file(&self, web: &str) -> Option<(&'static str, String)> {
        Some(match self.client() {
            Client::Bios => ("PXEClient", Part::BiosLoader.name().into()),
            Client::Uefi => ("PXEClient", Part::UefiLoader.name().into()),
            Client::UefiHttp => ("HTTPClient", format!("{web}/{}", Part::UefiLoader.name())),
            Client::Ipxe => ("PXEClient", format!("{web}/hosts/{}", hex::encode(self.mac().0))),
            Client::Foreign | Client::System => return None,
        })
    }

    pub fn reply_to(&self, sender: SocketAddrV4) -> SocketAddrV4 {
        match self.address_at(24) {
            Some(relay) => SocketAddrV4::new(relay, SERVER_PORT),
            None if sender.ip().is_unspecified() => {
                SocketAddrV4::new(Ipv4Addr::BROADCAST, CLIENT_PORT)
            }
            None => sender,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 7);

    fn packet(options: &[u8]) -> Vec<u8> {
        [&[1, 1, 6][..], &[0; HEADER - 3], &COOKIE, options].concat()
    }

    fn answer(packet: &[u8], port: u16, leases: bool) -> Option<Vec<u8>> {
        let lease =
            Lease { address: ADDRESS, netmask: Ipv4Addr::BROADCAST, router: None, dns: &[] };
        let terms = Terms {
            server: [192, 0, 2, 1].into(),
            web: "http://w",
            lease: leases.then_some(lease),
        };
        Request::parse(packet)?.answer(port, &terms)
    }

    #[test]
    fn a_proxy_gives_no_address_and_leaves_leases_alone() {
        let from_firmware = |kind| packet(&[&[53, 1, kind, 60, 9], &b"PXEClient"[..]].concat());
        let offer = answer(&from_firmware(DISCOVER), SERVER_PORT, false).unwrap();
        assert!(offer[16..20] == [0; 4] && offer[FILE..].starts_with(b"undionly.kpxe\0"));
        assert_eq!(answer(&from_firmware(REQUEST), SERVER_PORT, false), None);
        assert_eq!(answer(&packet(&[53, 1, DISCOVER]), SERVER_PORT, false), None);
    }

    #[test]
    fn a_server_acknowledges_only_its_own_offer() {
        let kind = |more: &[u8]| {
            let reply = answer(&packet(&[&[53, 1, REQUEST], more].concat()), SERVER_PORT, true);
            reply.map(|reply| reply[HEADER + 6])
        };
        assert_eq!(kind(&[50, 4, 192, 0, 2, 7]), Some(ACK));
        assert_eq!(kind(&[50, 4, 192, 0, 2, 8]), Some(NAK));
        assert_eq!(kind(&[50, 4, 192, 0, 2, 8, 54, 4, 192, 0, 2, 2]), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_options_get_a_well_formed_answer_or_none(options: Vec<(u8, Vec<u8>)>, end: Vec<u8>) {
            let encoded = options.iter().flat_map(|(code, it)| [&[code % 100, it.len() as u8], &it[..]].concat());
            let start = [&[53, 1, DISCOVER, 60, 9], &b"PXEClient"[..]].concat();
            let packet = packet(&[start, encoded.collect(), end].concat());
            if let Some(mut reply) = answer(&packet, SERVER_PORT, true) {
                reply[0] = 1;
                prop_assert!(Request::parse(&reply).is_some());
            }
        }
    }
}
