//! The built-in pod network: a bridge on the node.

use anyhow::Result;
use ipnet::Ipv4Net;

use crate::host::Link;
use crate::system::{self, PUBLIC};
use crate::template::{self, Values};

const CONFIG: &str = "/etc/cni/net.d/10-kimg-bridge.conflist";

pub fn set_up_bridge(subnet: Ipv4Net, link: &Link) -> Result<()> {
    let mtu = fs_err::read_to_string(format!("/sys/class/net/{}/mtu", link.interface))?;
    let values = Values::from([("subnet", subnet.to_string()), ("mtu", mtu.trim().into())]);
    system::write(CONFIG, template::render(&format!("templates{CONFIG}"), &values)?, PUBLIC)
}
