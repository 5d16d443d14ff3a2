//! Settings that pass to networkd one for one.

use std::net::IpAddr;

use anyhow::Result;

use super::{Options, network_or_host};
use crate::config::yaml::{Field, Word};

#[derive(Clone, Copy)]
pub enum Form {
    Word,
    Number,
    Switch,
    /// A time, in milliseconds unless it has a unit.
    Milliseconds,
    Addresses,
    Network,
    /// A word, or its index in this list, as the kernel also takes it.
    Choice(&'static [&'static str]),
}

/// networkd's name for a setting, its names in the three formats, and its form.
pub type Table = &'static [(&'static str, &'static [&'static str], Form)];

const BOND_MODES: &[&str] = &[
    "balance-rr",
    "active-backup",
    "balance-xor",
    "broadcast",
    "802.3ad",
    "balance-tlb",
    "balance-alb",
];
const HASH_POLICIES: &[&str] = &["layer2", "layer3+4", "layer2+3", "encap2+3", "encap3+4"];

pub const BOND: Table = &[
    ("Mode", &["mode", "bond-mode"], Form::Choice(BOND_MODES)),
    ("LACPTransmitRate", &["lacp-rate", "bond-lacp-rate"], Form::Choice(&["slow", "fast"])),
    ("MIIMonitorSec", &["mii-monitor-interval", "bond-miimon"], Form::Milliseconds),
    ("MinLinks", &["min-links", "bond-min-links"], Form::Number),
    (
        "TransmitHashPolicy",
        &["transmit-hash-policy", "bond-xmit-hash-policy"],
        Form::Choice(HASH_POLICIES),
    ),
    ("AdSelect", &["ad-select", "bond-ad-select"], Form::Choice(&["stable", "bandwidth", "count"])),
    ("ARPIntervalSec", &["arp-interval", "bond-arp-interval"], Form::Milliseconds),
    ("ARPIPTargets", &["arp-ip-targets", "bond-arp-ip-target"], Form::Addresses),
    ("ARPValidate", &["arp-validate", "bond-arp-validate"], Form::Word),
    ("UpDelaySec", &["up-delay", "bond-updelay"], Form::Milliseconds),
    ("DownDelaySec", &["down-delay", "bond-downdelay"], Form::Milliseconds),
    ("FailOverMACPolicy", &["fail-over-mac-policy", "bond-fail-over-mac"], Form::Word),
    ("GratuitousARP", &["gratuitous-arp", "gratuitious-arp", "bond-num-grat-arp"], Form::Number),
    ("PrimaryReselectPolicy", &["primary-reselect-policy", "bond-primary-reselect"], Form::Word),
    (PRIMARY, &["primary", "bond-primary"], Form::Word),
];

/// networkd wants this one in the member's file.
pub const PRIMARY: &str = "PrimarySlave";

pub const BRIDGE: Table = &[
    ("STP", &["stp", "bridge-stp"], Form::Switch),
    ("Priority", &["priority", "bridge-bridgeprio"], Form::Number),
    ("AgeingTimeSec", &["ageing-time", "aging-time", "bridge-ageing"], Form::Word),
    ("ForwardDelaySec", &["forward-delay", "bridge-fd"], Form::Word),
    ("HelloTimeSec", &["hello-time", "bridge-hello"], Form::Word),
    ("MaxAgeSec", &["max-age", "bridge-maxage"], Form::Word),
];

pub const DHCP: Table = &[
    ("UseDNS", &["use-dns"], Form::Switch),
    ("UseNTP", &["use-ntp"], Form::Switch),
    ("UseMTU", &["use-mtu"], Form::Switch),
    ("UseRoutes", &["use-routes"], Form::Switch),
    ("UseDomains", &["use-domains"], Form::Word),
    ("SendHostname", &["send-hostname"], Form::Switch),
    ("Hostname", &["hostname"], Form::Word),
    ("RouteMetric", &["route-metric"], Form::Number),
];

pub const ROUTE: Table = &[
    ("Metric", &["metric"], Form::Number),
    ("Table", &["table"], Form::Number),
    ("MTUBytes", &["mtu"], Form::Number),
    ("GatewayOnLink", &["on-link", "onlink"], Form::Switch),
    ("PreferredSource", &["from"], Form::Addresses),
    ("Scope", &["scope"], Form::Word),
];

pub const RULE: Table = &[
    ("From", &["from"], Form::Network),
    ("To", &["to"], Form::Network),
    ("Table", &["table"], Form::Number),
    ("Priority", &["priority"], Form::Number),
    ("FirewallMark", &["mark"], Form::Number),
];

pub fn read(settings: &Field, table: Table) -> Result<Options> {
    let fields = table.iter().map(|&(key, names, form)| (key, settings.any(names), form));
    let given = fields.filter(|(_, field, _)| field.is_given());
    given.map(|(key, field, form)| Ok((key, value(&field, form)?))).collect()
}

fn value(field: &Field, form: Form) -> Result<String> {
    Ok(match form {
        Form::Word => field.read::<Word>()?.to_string(),
        Form::Number => field.read::<u32>()?.to_string(),
        Form::Switch => field.read::<bool>()?.to_string(),
        Form::Milliseconds => match field.read_if_it_is::<u32>() {
            Some(number) => format!("{number}ms"),
            None => value(field, Form::Word)?,
        },
        Form::Addresses => {
            let addresses = field.read::<Vec<IpAddr>>()?;
            addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" ")
        }
        Form::Network => network_or_host(field)?.to_string(),
        Form::Choice(words) => field.text_as(&format!("one of {}", words.join(", ")), |text| {
            let by_index = text.parse().ok().and_then(|index: usize| words.get(index));
            by_index.or(words.iter().find(|word| **word == text)).map(|word| word.to_string())
        })?,
    })
}
