//! cloud-init's network config, version 2, which is a subset of netplan's.

use anyhow::Result;

use super::{Device, Link, Match, Network, Options, Route, network_or_host, options};
use crate::config::yaml::{Field, Name, Word};

pub fn read(root: &Field, network: &mut Network) -> Result<()> {
    root.accept(&["renderer"]);
    for section in ["ethernets", "bonds", "bridges", "vlans"] {
        for (id, item) in root.get(section).entries()? {
            let name = Name::new(id).ok_or_else(|| item.invalid("is not an interface's name"))?;
            let members = || item.take::<Vec<Name>>("interfaces").map(FromIterator::from_iter);
            let settings = |table| options::read(&item.get("parameters"), table);
            let device = match section {
                "ethernets" => Device::Physical(matching(id, &item)?),
                "bonds" => Device::Bond { members: members()?, options: settings(options::BOND)? },
                "bridges" => {
                    Device::Bridge { members: members()?, options: settings(options::BRIDGE)? }
                }
                _ => Device::vlan(item.take("link")?, &item.get("id"))?,
            };
            network.add(&item, name, link(device, &item)?)?;
        }
    }
    Ok(())
}

fn matching(id: &str, item: &Field) -> Result<Match> {
    let by = item.get("match");
    let found = Match {
        name: if by.is_given() { by.take("name")? } else { Word::new(id) },
        mac: by.take("macaddress")?,
        drivers: by.take("driver")?,
        rename: item.take("set-name")?,
    };
    // Only `match: {}` says that any interface will do.
    let has_keys = by.value.as_object().is_some_and(|table| !table.is_empty());
    if has_keys && found.name.is_none() && found.mac.is_none() && found.drivers.is_empty() {
        return Err(by.invalid("names no interface: give a `name`, `macaddress` or `driver`"));
    }
    Ok(found)
}

fn link(device: Device, item: &Field) -> Result<Link> {
    let dhcp = |key| -> Result<Option<Options>> {
        let overrides = options::read(&item.get(&format!("{key}-overrides")), options::DHCP)?;
        Ok(item.is_on(key)?.then_some(overrides))
    };
    // A MAC address is the default.
    let identifier = item.get("dhcp-identifier");
    let is_duid = |text: &str| match &*text.trim().to_lowercase() {
        "duid" => Some(true),
        "mac" => Some(false),
        _ => None,
    };
    let uses_duid = identifier.is_given() && identifier.text_as("duid or mac", is_duid)?;
    let mut dhcp4 = dhcp("dhcp4")?;
    if let Some(options) = dhcp4.as_mut().filter(|_| uses_duid) {
        options.insert("ClientIdentifier", "duid".into());
    }
    let (resolvers, rules) = (item.get("nameservers"), item.get("routing-policy").items());
    let mut link = Link {
        device,
        mac: item.take("macaddress")?,
        mtu: item.take("mtu")?,
        optional: item.is_on("optional")?,
        dhcp4,
        dhcp6: dhcp("dhcp6")?,
        accept_ra: item.take("accept-ra")?,
        addresses: item.take("addresses")?,
        routes: item.get("routes").items().iter().map(route).collect::<Result<_>>()?,
        rules: rules
            .iter()
            .map(|rule| options::read(rule, options::RULE))
            .collect::<Result<_>>()?,
        dns: resolvers.take("addresses")?,
        search: resolvers.take("search")?,
    };
    link.add_gateway(&item.get("gateway4"))?;
    link.add_gateway(&item.get("gateway6"))?;
    Ok(link)
}

fn route(item: &Field) -> Result<Route> {
    let to = item.get("to");
    let to = (to.value != "default").then(|| network_or_host(&to)).transpose()?;
    Route::new(item, to, item.take("via")?)
}
