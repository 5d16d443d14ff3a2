//! cloud-init's network config, version 1.

use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;

use super::{Device, Link, Mac, Match, Network, Options, Route, options};
use crate::config::yaml::{Field, Name, Word};

pub fn read(root: &Field, network: &mut Network) -> Result<()> {
    let (mut dns, mut search, mut routes) = (Vec::new(), Vec::new(), Vec::new());
    for item in root.get("config").items() {
        match &*item.take::<String>("type")? {
            "nameserver" => {
                dns.extend(item.take::<Vec<IpAddr>>("address")?);
                search.extend(item.take::<Vec<Word>>("search")?);
            }
            "route" => routes.push((route(&item)?, item)),
            "loopback" => item.accept(&["name", "subnets"]),
            kind => network.add(&item, item.take("name")?, link(&item, kind)?)?,
        }
    }
    network.share_resolvers(&dns, &search);
    for (route, place) in routes {
        let links = network.links.values_mut();
        let reaching = links.filter_map(|link| {
            let is_near = route.via.is_some_and(|via| link.is_on_link(via));
            (is_near || link.dhcp4.is_some()).then_some((is_near, link))
        });
        let nearest = reaching.min_by_key(|(is_near, _)| !is_near);
        let unreachable = || place.invalid("has a gateway in no interface's subnet");
        nearest.ok_or_else(unreachable)?.1.routes.insert(route);
    }
    Ok(())
}

impl Network {
    /// Gives resolvers that belong to no interface to each that has an address and none of its own.
    pub(super) fn share_resolvers(&mut self, dns: &[IpAddr], search: &[Word]) {
        for link in self.links.values_mut() {
            let is_used =
                !link.addresses.is_empty() || link.dhcp4.is_some() || link.dhcp6.is_some();
            if is_used && link.dns.is_empty() && link.search.is_empty() {
                (link.dns, link.search) = (dns.into(), search.into());
            }
        }
    }
}

fn link(item: &Field, kind: &str) -> Result<Link> {
    let mut mac: Option<Mac> = item.take("mac_address")?;
    let members = |key| item.take::<Vec<Name>>(key).map(FromIterator::from_iter);
    let settings = |table| options::read(&item.get("params"), table);
    let device = match kind {
        "physical" if mac.is_some() => Device::Physical(Match {
            mac: mac.take(),
            rename: item.take("name")?,
            ..Match::default()
        }),
        "physical" => Device::Physical(Match { name: item.take("name")?, ..Match::default() }),
        "bond" => {
            Device::Bond { members: members("bond_interfaces")?, options: settings(options::BOND)? }
        }
        "bridge" => Device::Bridge {
            members: members("bridge_interfaces")?,
            options: settings(options::BRIDGE)?,
        },
        "vlan" => Device::vlan(item.take("vlan_link")?, &item.get("vlan_id"))?,
        _ => {
            let kinds = "must be physical, bond, bridge, vlan, nameserver or route";
            return Err(item.get("type").invalid(kinds));
        }
    };
    item.accept(&["id"]);
    let (mtu, accept_ra) = (item.take("mtu")?, item.take("accept-ra")?);
    let mut link = Link { device, mac, mtu, accept_ra, ..Link::default() };
    item.get("subnets").items().iter().try_for_each(|subnet| add_subnet(&mut link, subnet))?;
    Ok(link)
}

/// OpenStack's networks differ from subnets only in a few names.
pub fn add_subnet(link: &mut Link, subnet: &Field) -> Result<()> {
    let dhcp = || -> Result<Option<Options>> {
        let metric = subnet.take::<Option<u32>>("metric")?;
        Ok(Some(metric.map(|metric| ("RouteMetric", metric.to_string())).into_iter().collect()))
    };
    match &*subnet.take::<String>("type")? {
        "dhcp" | "dhcp4" | "ipv4_dhcp" => link.dhcp4 = dhcp()?,
        "dhcp6" | "ipv6_dhcp" | "ipv6_slaac" | "ipv6_dhcpv6-stateful" | "ipv6_dhcpv6-stateless" => {
            link.dhcp6 = dhcp()?;
        }
        "static" | "static6" | "ipv4" | "ipv6" => {
            link.addresses.push(with_prefix(subnet, &subnet.any(&["address", "ip_address"]))?);
            link.add_gateway(&subnet.get("gateway"))?;
        }
        "manual" => {}
        _ => {
            return Err(subnet
                .get("type")
                .invalid("must be dhcp4, dhcp6, static, static6 or manual"));
        }
    }
    subnet.accept(&["control", "broadcast", "ipv4", "ipv6"]);
    link.dns.extend(subnet.take::<Vec<IpAddr>>("dns_nameservers")?);
    link.search.extend(subnet.take::<Vec<Word>>("dns_search")?);
    for item in subnet.get("routes").items() {
        link.routes.insert(route(&item)?);
    }
    Ok(())
}

fn route(item: &Field) -> Result<Route> {
    let to = item.any(&["network", "destination"]);
    let to = to.is_given().then(|| with_prefix(item, &to)).transpose()?;
    Route::new(item, to, item.take("gateway")?)
}

/// An address whose prefix is written after it, or beside it as a length or a mask.
fn with_prefix(table: &Field, address: &Field) -> Result<IpNet> {
    let masked = |address, mask: &str| match mask.trim().parse() {
        Ok(length) => IpNet::new(address, length).ok(),
        Err(_) => IpNet::with_netmask(address, mask.trim().parse().ok()?).ok(),
    };
    let mask = table.any(&["netmask", "prefix"]);
    match address.read_if_it_is::<IpAddr>() {
        Some(address) if address.is_unspecified() && !mask.is_given() => {
            Ok(super::everywhere(address))
        }
        Some(address) => mask.text_as("a netmask or a prefix length", |it| masked(address, it)),
        None => address.text_as("an address and a prefix length, as in 192.0.2.5/24", |text| {
            let (address, mask) = text.split_once('/')?;
            masked(address.trim().parse().ok()?, mask)
        }),
    }
}
