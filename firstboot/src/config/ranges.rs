//! The addresses of pods and Services.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

use super::{Host, Invalid, Settings};

pub(super) const PODS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 244, 0, 0), 16);
pub(super) const SERVICES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 12);
const APART: &str = "choose ranges apart from each other and from the machines' network";

/// The second family of a dual-stack cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Ipv6Ranges {
    pub pod_range: Ipv6Net,
    pub service_range: Ipv6Net,
}

impl Default for Ipv6Ranges {
    fn default() -> Self {
        let private = |third| Ipv6Addr::new(0xfd00, 0x10, third, 0, 0, 0, 0, 0);
        Self {
            pod_range: Ipv6Net::new_assert(private(0x244), 48),
            service_range: Ipv6Net::new_assert(private(0x96), 112),
        }
    }
}

/// The ranges of one address family.
#[derive(Clone, Copy)]
pub struct Family {
    pub pods: IpNet,
    pub services: IpNet,
}

impl Family {
    /// `4` or `6`, as flags spell it.
    pub fn version(self) -> u8 {
        if self.pods.addr().is_ipv4() { 4 } else { 6 }
    }

    /// The prefix length of each node's share of the pods' range.
    pub fn node_prefix(self) -> u8 {
        if self.version() == 4 { 24 } else { 64 }
    }

    pub fn first_node_subnet(self) -> IpNet {
        IpNet::new_assert(self.pods.network(), self.node_prefix())
    }

    fn check(self) -> Result<(), Invalid> {
        // The controller manager and the API server set these bounds.
        let (node, whole) = (self.node_prefix(), self.services.max_prefix_len());
        check_size("pod_range", self.pods, node - 16..=node)?;
        check_size("service_range", self.services, whole - 20..=whole - 4)?;
        let Self { pods, services } = self;
        if pods.contains(&services) || services.contains(&pods) {
            let is_default = [PODS.into(), Ipv6Ranges::default().pod_range.into()].contains(&pods);
            let key = if is_default { "service_range" } else { "pod_range" };
            let cause = format!("pod_range, {pods}, overlaps service_range, {services}");
            return Err(Invalid::new(key, cause, APART));
        }
        Ok(())
    }
}

fn check_size(key: &str, range: IpNet, prefixes: RangeInclusive<u8>) -> Result<(), Invalid> {
    if range != range.trunc() {
        let cause = format!("{range} is an address within {}", range.trunc());
        return Err(Invalid::new(key, cause, "write the range's first address"));
    }
    if !prefixes.contains(&range.prefix_len()) {
        let cause = format!("{key} must be between /{} and /{}", prefixes.start(), prefixes.end());
        return Err(Invalid::new(key, cause, "choose a range of that size"));
    }
    Ok(())
}

impl Settings {
    /// IPv4, and then IPv6 if the cluster has it.
    pub fn families(&self) -> impl Iterator<Item = Family> + use<> {
        let first = Family { pods: self.pod_range.into(), services: self.service_range.into() };
        let second = self.ipv6.as_ref().map(|ranges| Family {
            pods: ranges.pod_range.into(),
            services: ranges.service_range.into(),
        });
        [first].into_iter().chain(second)
    }

    /// One range of each family, with commas between.
    pub fn list_ranges(&self, range_of: fn(Family) -> IpNet) -> String {
        self.families().map(|family| range_of(family).to_string()).collect::<Vec<_>>().join(",")
    }

    pub fn is_service_address(&self, address: IpAddr) -> bool {
        self.families().any(|family| family.services.contains(&address))
    }

    /// The address of the `kubernetes` Service.
    pub fn api_service(&self) -> Ipv4Addr {
        self.service_address(1)
    }

    pub fn dns_service(&self) -> Ipv4Addr {
        self.service_address(10)
    }

    fn service_address(&self, index: u32) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.service_range.network().to_bits() + index)
    }

    pub(super) fn check_ranges(&self) -> Result<(), Invalid> {
        for family in self.families() {
            let table: &[_] = if family.version() == 6 { &["ipv6"] } else { &[] };
            family.check().map_err(|invalid| invalid.within(table))?;
        }
        for (name, range) in [("pod_range", self.pod_range), ("service_range", self.service_range)]
        {
            for (key, host) in self.machines() {
                if matches!(host, Host::Address(address) if range.contains(&address)) {
                    return Err(Invalid::new(key, format!("{host} is in {name}, {range}"), APART));
                }
            }
        }
        Ok(())
    }
}
