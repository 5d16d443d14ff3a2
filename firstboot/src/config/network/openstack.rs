//! A config drive's `network_data.json`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;

use super::{Device, Link, MAX_NAME, Mac, Match, Network, options, v1};
use crate::config::yaml::{Field, Name};

pub fn read(root: &Field, network: &mut Network) -> Result<()> {
    let mut items = root.get("links").items();
    // A VLAN is named after its parent, which must have its own name by then.
    items.sort_by_key(|item| ["bond", "vlan"].iter().position(|kind| item.value["type"] == *kind));
    let mut names = BTreeMap::<String, Name>::new();
    for item in items {
        let (name, mut link) = link(&item, &names, network)?;
        let id: String = item.take("id")?;
        for subnet in root.get("networks").items() {
            if subnet.take::<String>("link")? == id {
                add_subnet(&mut link, &subnet)?;
            }
        }
        names.insert(id, name.clone());
        network.add(&item, name, link)?;
    }
    network.share_resolvers(&resolvers(root)?, &[]);
    Ok(())
}

fn link(item: &Field, names: &BTreeMap<String, Name>, so_far: &Network) -> Result<(Name, Link)> {
    let named = |id: &Field| id.text_as("the `id` of another link", |id| names.get(id).cloned());
    let mut mac: Option<Mac> = item.any(&["vlan_mac_address", "ethernet_mac_address"]).read()?;
    let (name, device) = match &*item.take::<String>("type")? {
        "bond" => {
            let members =
                item.get("bond_links").items().iter().map(named).collect::<Result<_>>()?;
            let bonds = so_far.links.values().filter(|it| matches!(it.device, Device::Bond { .. }));
            let options = options::read(item, options::BOND)?;
            (format!("bond{}", bonds.count()), Device::Bond { members, options })
        }
        "vlan" => {
            let (parent, id) = (named(&item.get("vlan_link"))?, item.take::<u32>("vlan_id")?);
            let name = Some(format!("{parent}.{id}")).filter(|name| name.len() <= MAX_NAME);
            (name.unwrap_or(format!("vlan{id}")), Device::vlan(parent, &item.get("vlan_id"))?)
        }
        _ => {
            mac = None;
            let mac = Some(item.take("ethernet_mac_address")?);
            let found = Match { mac, rename: item.take("name")?, ..Match::default() };
            (item.take::<Name>("id")?.to_string(), Device::Physical(found))
        }
    };
    item.accept(&["vif_id", "name"]);
    let name = Name::new(&name).expect("it is made of names and numbers");
    Ok((name, Link { device, mac, mtu: item.take("mtu")?, ..Link::default() }))
}

fn add_subnet(link: &mut Link, subnet: &Field) -> Result<()> {
    subnet.accept(&["id", "network_id"]);
    match subnet.value["type"].as_str() {
        Some("ipv6" | "static6") => link.accept_ra = Some(false),
        Some("ipv6_dhcp" | "ipv6_dhcpv6-stateful") => link.accept_ra = Some(true),
        _ => {}
    }
    if subnet.value["type"] != "ipv4" && subnet.value["type"] != "ipv6" {
        // Nova also lists the address that DHCP or a router will give.
        subnet.accept(&["ip_address", "netmask"]);
    }
    link.dns.extend(resolvers(subnet)?);
    v1::add_subnet(link, subnet)
}

fn resolvers(table: &Field) -> Result<Vec<IpAddr>> {
    let services = table.get("services").items();
    let dns = services.iter().filter(|service| service.get("type").value == "dns");
    dns.map(|service| service.take("address")).collect()
}
