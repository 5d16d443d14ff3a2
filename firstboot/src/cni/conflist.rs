//! The file from which containerd learns how to attach a pod.

use anyhow::{Context, Result};
use ipnet::IpNet;
use kimg_firstboot::config::Cni;
use serde_json::{Value, json};

use crate::node::Node;
use crate::system::{self, PUBLIC};
use crate::template::{self, Values};

const BRIDGE: &str = "/etc/cni/net.d/10-kimg-bridge.conflist";
const KUBE_ROUTER: &str = "/etc/cni/net.d/10-kuberouter.conflist";

fn path_for(cni: Cni) -> Option<&'static str> {
    match cni {
        Cni::Bridge => Some(BRIDGE),
        Cni::KubeRouter => Some(KUBE_ROUTER),
        Cni::Addon | Cni::None => None,
    }
}

/// containerd takes the first file by name, whichever network is meant.
pub fn remove_stale(cni: Cni) -> Result<()> {
    let Some(own) = path_for(cni) else { return Ok(()) };
    [BRIDGE, KUBE_ROUTER].into_iter().filter(|path| *path != own).try_for_each(system::remove)
}

pub fn write(node: &Node, subnets: &[IpNet]) -> Result<()> {
    let Some(path) = path_for(node.cni()) else { return Ok(()) };
    let mtu = fs_err::read_to_string(format!("/sys/class/net/{}/mtu", node.link.interface))?;
    let values = Values::from([("mtu", mtu.trim().into())]);
    let template = serde_json::from_str(&template::render(path, &values)?)?;
    let present = system::read_if_present(path)?.and_then(|it| serde_json::from_slice(&it).ok());
    let wanted = filled(template, subnets, present.as_ref());
    let wanted = wanted.with_context(|| format!("{path}'s template must begin with a bridge"))?;
    // containerd loads its networks again at every write.
    if present.as_ref() == Some(&wanted) {
        return Ok(());
    }
    system::write(path, format!("{wanted:#}\n"), PUBLIC)
}

/// kube-router edits the file too. It adds subnets and removes none, so those are taken from the
/// Node alone. It also sets the MTU, which is kept unless the template has one.
fn filled(mut template: Value, subnets: &[IpNet], present: Option<&Value>) -> Option<Value> {
    let bridge = template.pointer_mut("/plugins/0")?.as_object_mut()?;
    let ranges = subnets.iter().map(|subnet| json!([{ "subnet": subnet }])).collect();
    bridge.get_mut("ipam")?.as_object_mut()?.insert("ranges".into(), ranges);
    if let Some(mtu) = present.and_then(|it| it.pointer("/plugins/0/mtu")) {
        bridge.entry("mtu").or_insert(mtu.clone());
    }
    Some(template)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rendering_again_keeps_the_nodes_subnet_and_kube_routers_mtu() {
        let file = |bridge: Value| json!({ "plugins": [bridge] });
        let ranges = |subnets: &[&str]| json!({ "ranges": subnets.iter().map(|it| json!([{ "subnet": it }])).collect::<Value>() });
        let present = file(json!({ "mtu": 1480, "ipam": ranges(&["10.9.0.0/24", "10.1.0.0/24"]) }));
        let render =
            |bridge| filled(file(bridge), &["10.1.0.0/24".parse().unwrap()], Some(&present));
        let expected = |mtu| Some(file(json!({ "mtu": mtu, "ipam": ranges(&["10.1.0.0/24"]) })));
        assert_eq!(render(json!({ "ipam": {} })), expected(1480));
        assert_eq!(render(json!({ "mtu": 9000, "ipam": {} })), expected(9000));
        assert_eq!(render(json!({})), None);
    }
}
