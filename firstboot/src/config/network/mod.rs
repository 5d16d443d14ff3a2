//! Network config: cloud-init's versions 1 and 2 and OpenStack's, read into one model.

mod networkd;
mod openstack;
mod options;
#[cfg(test)]
mod tests;
mod v1;
mod v2;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Result, ensure};
use ipnet::IpNet;
use serde::Serialize;
use serde_json::json;

use super::Refusal;
use super::user_data::MAX_UNPACKED;
use super::yaml::{Document, Field, FromField, Name, Word};
pub use networkd::FILE_PREFIX;

/// The most that the kernel allows in an interface's name.
const MAX_NAME: usize = 15;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Network {
    links: BTreeMap<Name, Link>,
    pub refused: Vec<Refusal>,
}

/// Settings of one section of a networkd file, by networkd's names.
type Options = BTreeMap<&'static str, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
struct Link {
    device: Device,
    /// The address to give it, not the one to find it by.
    mac: Option<Mac>,
    mtu: Option<u32>,
    /// Whether the boot goes on without it.
    optional: bool,
    dhcp4: Option<Options>,
    dhcp6: Option<Options>,
    accept_ra: Option<bool>,
    addresses: Vec<IpNet>,
    routes: BTreeSet<Route>,
    rules: Vec<Options>,
    dns: Vec<IpAddr>,
    search: Vec<Word>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Device {
    Physical(Match),
    Bond { members: BTreeSet<Name>, options: Options },
    Bridge { members: BTreeSet<Name>, options: Options },
    Vlan { parent: Name, id: u32 },
}

impl Default for Device {
    fn default() -> Self {
        Self::Physical(Match::default())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
struct Match {
    name: Option<Word>,
    mac: Option<Mac>,
    drivers: Vec<Word>,
    rename: Option<Name>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Route {
    to: IpNet,
    via: Option<IpAddr>,
    options: Options,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
struct Mac(String);

impl FromField for Mac {
    fn from_field(field: &Field) -> Result<Self> {
        field.text_as("a MAC address, as in 52:54:00:12:34:56", |text| {
            let text = text.trim().to_lowercase().replace('-', ":");
            let is_byte = |part: &str| part.len() == 2 && hex::decode(part).is_ok();
            (text.len() == 17 && text.split(':').all(is_byte)).then_some(Self(text))
        })
    }
}

impl Network {
    /// Tells the three formats apart by their keys. With no link in it, a machine keeps to DHCP.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() <= MAX_UNPACKED, "it is over 4 MiB");
        let document = Document::parse(bytes)?;
        let top = document.root();
        let root = Some(top.get("network")).filter(Field::is_given).unwrap_or(top);
        let mut network = Self::default();
        if root.get("links").is_given() {
            openstack::read(&root, &mut network)?;
        } else if root.is_given()
            && *root.value != json!({})
            && root.get("config").value != "disabled"
        {
            match root.take::<u32>("version")? {
                1 => v1::read(&root, &mut network)?,
                2 => v2::read(&root, &mut network)?,
                _ => return Err(root.get("version").invalid("must be 1 or 2")),
            }
        }
        network.check()?;
        network.refused = document.refusals()?;
        Ok(network)
    }

    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    /// The fixed addresses that the boot waits for.
    pub fn required_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let required = self.links.values().filter(|link| !link.optional);
        required.flat_map(|link| link.addresses.iter().map(IpNet::addr))
    }

    fn add(&mut self, place: &Field, name: Name, link: Link) -> Result<()> {
        let kernel_name = match &link.device {
            Device::Physical(found) => found.rename.as_ref(),
            _ => Some(&name),
        };
        if kernel_name.is_some_and(|name| name.len() > MAX_NAME) {
            return Err(place.invalid(format!("must have a name of at most {MAX_NAME} characters")));
        }
        match self.links.insert(name, link) {
            Some(_) => Err(place.invalid("has the name of an earlier interface")),
            None => Ok(()),
        }
    }

    fn check(&self) -> Result<()> {
        let mut enslaved = BTreeSet::new();
        for (name, link) in &self.links {
            for lower in link.device.lower() {
                let is_defined = lower != name && self.links.contains_key(lower);
                ensure!(is_defined, "`{name}` is built on `{lower}`: define that interface too");
                let is_free = matches!(link.device, Device::Vlan { .. }) || enslaved.insert(lower);
                ensure!(is_free, "`{lower}` is in two bonds or bridges: take it out of one");
            }
        }
        Ok(())
    }
}

impl Device {
    /// The interfaces that it is built on.
    fn lower(&self) -> Vec<&Name> {
        match self {
            Self::Physical(_) => Vec::new(),
            Self::Bond { members, .. } | Self::Bridge { members, .. } => members.iter().collect(),
            Self::Vlan { parent, .. } => vec![parent],
        }
    }

    fn vlan(parent: Name, id: &Field) -> Result<Self> {
        let parse = |text: &str| text.trim().parse().ok().filter(|id| *id <= 4094);
        Ok(Self::Vlan { parent, id: id.text_as("a number up to 4094", parse)? })
    }
}

impl Link {
    fn is_on_link(&self, neighbour: IpAddr) -> bool {
        self.addresses.iter().any(|network| network.contains(&neighbour))
    }

    fn add_gateway(&mut self, gateway: &Field) -> Result<()> {
        if let Some(via) = gateway.read()? {
            self.routes.insert(Route {
                to: everywhere(via),
                via: Some(via),
                options: Options::new(),
            });
        }
        Ok(())
    }
}

impl Route {
    /// With no destination, it is the default route.
    fn new(place: &Field, to: Option<IpNet>, via: Option<IpAddr>) -> Result<Self> {
        let to = to.or(via.map(everywhere)).ok_or_else(|| place.invalid("needs a gateway"))?;
        let via = via.filter(|via| !via.is_unspecified());
        Ok(Self { to: to.trunc(), via, options: options::read(place, options::ROUTE)? })
    }
}

fn everywhere(family: IpAddr) -> IpNet {
    let any =
        if family.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    IpNet::new_assert(any, 0)
}

/// `ADDRESS/PREFIX`, or an address that stands for itself alone.
fn network_or_host(field: &Field) -> Result<IpNet> {
    field.read_if_it_is::<IpAddr>().map_or_else(|| field.read(), |host| Ok(host.into()))
}
