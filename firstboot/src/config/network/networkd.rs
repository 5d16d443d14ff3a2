//! A network as systemd-networkd's files.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::net::IpAddr;

use super::options::PRIMARY;
use super::{Device, Link, Mac, Match, Network, Options, Route};
use crate::config::yaml::Name;

pub const FILE_PREFIX: &str = "10-kimg-";

impl Network {
    /// Each file's text, by its name.
    pub fn networkd_files(&self) -> BTreeMap<String, String> {
        let mut files = BTreeMap::new();
        for (name, link) in &self.links {
            let mut add = |extension, Unit(text)| {
                files.insert(format!("{FILE_PREFIX}{name}.{extension}"), text.trim_start().into());
            };
            add("network", self.network_file(name, link));
            match &link.device {
                Device::Physical(found @ Match { rename: Some(new_name), .. }) => {
                    add("link", rename_file(found, new_name));
                }
                Device::Physical(_) => {}
                Device::Bond { options, .. } => add("netdev", netdev(name, link, "Bond", options)),
                Device::Bridge { options, .. } => {
                    add("netdev", netdev(name, link, "Bridge", options))
                }
                Device::Vlan { id, .. } => {
                    add("netdev", netdev(name, link, "VLAN", &[("Id", id.to_string())].into()));
                }
            }
        }
        files
    }

    fn network_file(&self, name: &Name, link: &Link) -> Unit {
        let uppers = self.links.iter().filter(|(_, upper)| upper.device.lower().contains(&name));
        let uppers: Vec<_> = uppers.map(|(name, upper)| (name, &upper.device)).collect();
        let is_bonded = uppers.iter().any(|(_, upper)| matches!(upper, Device::Bond { .. }));

        let mut unit = Unit::default();
        unit.section("Match");
        match &link.device {
            Device::Physical(found) => {
                // Devices built on it take its address, and a bond gives its members another.
                let by_mac = if is_bonded { "PermanentMACAddress" } else { "MACAddress" };
                let names = found.name.iter().map(|name| match &found.rename {
                    Some(new_name) => format!("{name} {new_name}"),
                    None => name.to_string(),
                });
                unit.each("Name", names).each(by_mac, &found.mac).each("Driver", &found.drivers);
                let is_specific = found.name.is_some() || found.mac.is_some();
                unit.set("Kind", if is_specific { "!bond bridge vlan" } else { "!*" });
                unit.set("Type", "ether")
            }
            _ => unit.set("Name", name),
        };
        unit.section("Link").each("MTUBytes", link.mtu);
        if matches!(link.device, Device::Physical(_)) {
            unit.each("MACAddress", &link.mac);
        }

        let dhcp = match (&link.dhcp4, &link.dhcp6) {
            (Some(_), Some(_)) => "yes",
            (Some(_), None) => "ipv4",
            (None, Some(_)) => "ipv6",
            (None, None) => "no",
        };
        unit.section("Network").set("DHCP", dhcp).each("IPv6AcceptRA", link.accept_ra);
        unit.each("Address", &link.addresses).each("DNS", &link.dns).each("Domains", &link.search);
        if !matches!(link.device, Device::Physical(_)) {
            unit.set("ConfigureWithoutCarrier", true);
        }
        for (upper, device) in uppers {
            match device {
                Device::Bond { options, .. } => {
                    let is_primary =
                        options.get(PRIMARY).is_some_and(|primary| **primary == **name);
                    unit.set("Bond", upper).each(PRIMARY, is_primary.then_some(true))
                }
                Device::Bridge { .. } => unit.set("Bridge", upper).set("LinkLocalAddressing", "no"),
                _ => unit.set("VLAN", upper),
            };
        }
        add_dhcp(&mut unit, link);
        link.routes.iter().for_each(|route| add_route(&mut unit, link, route));
        for rule in &link.rules {
            unit.section("RoutingPolicyRule").all(rule);
        }
        unit
    }
}

fn add_dhcp(unit: &mut Unit, link: &Link) {
    if let Some(overrides) = &link.dhcp4 {
        let mut options = Options::from([
            ("ClientIdentifier", "mac".into()),
            ("UseDomains", true.to_string()),
            ("UseHostname", false.to_string()),
            ("UseMTU", link.mtu.is_none().to_string()),
        ]);
        options.extend(overrides.clone());
        unit.section("DHCPv4").all(&options);
    }
    if let Some(overrides) = &link.dhcp6 {
        // With IPv6, routes and the MTU come from routers.
        let is_routers =
            |(key, _): &(&str, _)| ["RouteMetric", "UseMTU", "UseRoutes"].contains(key);
        let (routers, own): (Options, Options) =
            overrides.clone().into_iter().partition(is_routers);
        unit.section("DHCPv6").set("UseHostname", false).all(&own);
        unit.section("IPv6AcceptRA").each("RouteMetric", routers.get("RouteMetric"));
        unit.each("UseMTU", routers.get("UseMTU")).each("UseGateway", routers.get("UseRoutes"));
    }
}

fn add_route(unit: &mut Unit, link: &Link, route: &Route) {
    // Providers often give a /32 with a gateway outside it, which networkd would otherwise refuse.
    let is_outside = |via: IpAddr| match via {
        IpAddr::V4(_) => link.dhcp4.is_none() && !link.is_on_link(via),
        IpAddr::V6(v6) => {
            link.dhcp6.is_none() && !link.is_on_link(via) && !v6.is_unicast_link_local()
        }
    };
    let mut options = route.options.clone();
    if route.via.is_some_and(is_outside) {
        options.entry("GatewayOnLink").or_insert(true.to_string());
    }
    unit.section("Route").set("Destination", route.to).each("Gateway", route.via).all(&options);
}

fn rename_file(found: &Match, new_name: &Name) -> Unit {
    let mut unit = Unit::default();
    unit.section("Match").set("Kind", "!*").set("Type", "ether").each("OriginalName", &found.name);
    unit.each("PermanentMACAddress", &found.mac).each("Driver", &found.drivers);
    unit.section("Link").set("Name", new_name);
    unit
}

fn netdev(name: &Name, link: &Link, kind: &str, options: &Options) -> Unit {
    let mut options = options.clone();
    options.remove(PRIMARY);
    let mut unit = Unit::default();
    unit.section("NetDev").set("Name", name).set("Kind", kind.to_lowercase());
    unit.each("MACAddress", &link.mac).each("MTUBytes", link.mtu).section(kind).all(&options);
    unit
}

/// Every value is an address, a number, a [`Name`] or a `Word`, so none needs escaping.
#[derive(Default)]
struct Unit(String);

impl Unit {
    fn section(&mut self, name: &str) -> &mut Self {
        self.0.extend(["\n[", name, "]\n"]);
        self
    }

    fn set(&mut self, key: &str, value: impl Display) -> &mut Self {
        writeln!(self.0, "{key}={value}").expect("a string takes any text");
        self
    }

    fn each(&mut self, key: &str, values: impl IntoIterator<Item: Display>) -> &mut Self {
        values.into_iter().fold(self, |unit, value| unit.set(key, value))
    }

    fn all(&mut self, options: &Options) -> &mut Self {
        options.iter().fold(self, |unit, (key, value)| unit.set(key, value))
    }
}

impl Display for Mac {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}
