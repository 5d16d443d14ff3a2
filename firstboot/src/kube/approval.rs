//! Approves kubelets' certificates. Blanket approval would let any holder of the join token take
//! any node's name, and any node pass for the API server.

use std::net::IpAddr;

use anyhow::{Result, bail};
use kimg_firstboot::config::Settings;
use kimg_firstboot::standing::Roll;
use serde::Deserialize;
use serde_json::json;
use time::{Duration, OffsetDateTime};

use super::control_plane::shared_api_hosts;
use super::csr::NodeRequest;
use super::nodes::{self, NodeObject};
use crate::api::{Api, Objects};

pub const PATH: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";
const SERVING_SIGNER: &str = "kubernetes.io/kubelet-serving";

/// How long a name that was just given out is kept for its kubelet to report under.
const CLAIM: Duration = Duration::MINUTE;

#[derive(Clone, PartialEq, Deserialize)]
pub struct Csr {
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    request: String,
    signer_name: String,
    #[serde(default)]
    username: String,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
struct Status {
    #[serde(default)]
    conditions: Vec<Condition>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Condition {
    r#type: String,
    #[serde(default, with = "time::serde::rfc3339::option")]
    last_update_time: Option<OffsetDateTime>,
}

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Approve,
    /// It may yet become right, as when the node whose name it wants is found dead.
    Postpone,
    Deny(&'static str),
}

pub struct Approver<'a> {
    pub cluster: &'a Settings,
    pub roll: Roll,
}

impl Csr {
    fn is_from_token(&self) -> bool {
        self.spec.username.starts_with("system:bootstrap:")
    }

    /// Other requests are left to other approvers.
    fn is_ours_to_judge(&self) -> bool {
        self.status.conditions.is_empty()
            && [CLIENT_SIGNER, SERVING_SIGNER].contains(&&*self.spec.signer_name)
            && (self.is_from_token() || self.spec.username.starts_with("system:node:"))
    }

    fn claimed_name(&self, now: OffsetDateTime) -> Option<String> {
        let is_fresh = |it: &Condition| {
            it.r#type == "Approved"
                && it.last_update_time.is_some_and(|at| (now - at).abs() < CLAIM)
        };
        let is_claim = self.is_from_token() && self.status.conditions.iter().any(is_fresh);
        Some(NodeRequest::parse(is_claim.then_some(&self.spec.request)?)?.node)
    }
}

impl Approver<'_> {
    /// Fails if a request has to wait, so that the caller tries again.
    pub fn review(&self, api: &Api, requests: &Objects<Csr>) -> Result<()> {
        let open: Vec<_> = requests.iter().filter(|(_, csr)| csr.is_ours_to_judge()).collect();
        if open.is_empty() {
            return Ok(());
        }
        let (nodes, _) = api.list(nodes::PATH)?;
        let now = OffsetDateTime::now_utc();
        let mut claimed: Vec<_> = requests.values().flat_map(|it| it.claimed_name(now)).collect();
        let mut postponed = None;
        for (name, csr) in open {
            match self.judge(csr, &nodes, &claimed) {
                Verdict::Approve => {
                    conclude(api, name, "Approved", "checked by kimg")?;
                    let request = NodeRequest::parse(&csr.spec.request);
                    claimed.extend(request.filter(|_| csr.is_from_token()).map(|it| it.node));
                }
                Verdict::Deny(why) => conclude(api, name, "Denied", why)?,
                Verdict::Postpone => postponed = Some(name),
            }
        }
        let Some(name) = postponed else { return Ok(()) };
        bail!("{name} asks for a name or an address that is in use")
    }

    fn judge(&self, csr: &Csr, nodes: &Objects<NodeObject>, claimed: &[String]) -> Verdict {
        let Some(NodeRequest { node: name, hosts }) = NodeRequest::parse(&csr.spec.request) else {
            return Verdict::Deny("it is not a kubelet's request");
        };
        let node = nodes.get(&name);
        if self.is_reserved(&name, nodes) || hosts.iter().any(|it| self.is_reserved(it, nodes)) {
            return Verdict::Deny("it names a control plane, the API or a Service");
        }
        let is_client = csr.spec.signer_name == CLIENT_SIGNER && hosts.is_empty();
        if is_client && csr.is_from_token() {
            let is_taken = node.is_some_and(NodeObject::is_live) || claimed.contains(&name);
            return if is_taken { Verdict::Postpone } else { Verdict::Approve };
        }
        if csr.spec.username != format!("system:node:{name}") {
            return Verdict::Deny("a node may ask only for itself");
        }
        let is_address = |host: &&String| host.parse::<IpAddr>().is_ok();
        if hosts.iter().any(|host| !is_address(&host) && *host != name) {
            return Verdict::Deny("a node may serve under no name but its own");
        }
        let is_its_alone = |address: &String| {
            let holders = nodes.iter().filter(|(_, it)| it.is_live() && it.has_address(address));
            holders.map(|(holder, _)| holder).eq([&name])
        };
        if hosts.iter().filter(is_address).all(is_its_alone) {
            Verdict::Approve
        } else {
            Verdict::Postpone
        }
    }

    fn is_reserved(&self, host: &str, nodes: &Objects<NodeObject>) -> bool {
        let mut control_planes = nodes.iter().filter(|(_, node)| node.is_control_plane());
        let is_inner = |it: IpAddr| self.cluster.is_service_address(it) || it.is_loopback();
        // A wildcard or capitals would match other names than the one that is checked here.
        host.contains(|c: char| c == '*' || c.is_uppercase())
            || host.ends_with('.')
            || host == "localhost"
            || host.parse().is_ok_and(is_inner)
            || shared_api_hosts(self.cluster).iter().any(|it| it == host)
            || self.roll.founders.iter().any(|founder| founder.name.as_str() == host)
            || control_planes.any(|(name, node)| name == host || node.has_address(host))
    }
}

fn conclude(api: &Api, name: &str, outcome: &str, message: &str) -> Result<()> {
    let path = format!("{PATH}/{name}");
    let Some(mut csr) = api.get(&path)? else { return Ok(()) };
    // Every control plane reviews every request, and another may have been quicker.
    if csr["status"]["conditions"].is_null() {
        csr["status"]["conditions"] =
            json!([{ "type": outcome, "status": "True", "reason": "Kimg", "message": message }]);
        api.write("PUT", &format!("{path}/approval"), &csr)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use kimg_firstboot::standing::{Founder, Nonce};

    use super::super::csr::tests::encoded;
    use super::*;

    fn verdict(user: &str, name: &str, hosts: &[&str]) -> Verdict {
        let node = |name: &str, address, ready, label: &str| {
            let status = json!({
                "addresses": [{ "type": "InternalIP", "address": address }],
                "conditions": [{ "type": "Ready", "status": ready }],
            });
            let object = json!({ "metadata": { "labels": { label: "" } }, "status": status });
            (name.to_owned(), NodeObject::deserialize(object).unwrap())
        };
        let nodes = Objects::from([
            node("cp", "192.0.2.2", "Unknown", nodes::CONTROL_PLANE_LABEL),
            node("live", "192.0.2.7", "False", "a"),
            node("liar", "192.0.2.8", "True", "a"),
            node("victim", "192.0.2.8", "True", "a"),
            node("dead", "192.0.2.7", "Unknown", "a"),
        ]);
        let (seat, nonce) = ("192.0.2.1".parse().unwrap(), Nonce([0; 16]));
        let founder = Founder { seat, name: "unregistered".parse().unwrap(), nonce };
        let cluster = &Settings::new("c".parse().unwrap(), vec![founder.seat.clone()]);
        let spec = Spec {
            request: encoded(name, hosts, |_| {}),
            signer_name: if hosts.is_empty() { CLIENT_SIGNER } else { SERVING_SIGNER }.into(),
            username: format!("system:{user}"),
        };
        let csr = Csr { spec, status: Status::default() };
        Approver { cluster, roll: Roll::first(vec![founder]) }.judge(
            &csr,
            &nodes,
            &["claimed".into()],
        )
    }

    fn is_denied(user: &str, name: &str, hosts: &[&str]) -> bool {
        matches!(verdict(user, name, hosts), Verdict::Deny(_))
    }

    #[test]
    fn the_token_gets_only_a_name_that_is_free() {
        let by_token = |name| verdict("bootstrap:abcdef", name, &[]);
        assert_eq!(["new", "dead"].map(by_token), [Verdict::Approve, Verdict::Approve]);
        assert_eq!(["live", "claimed"].map(by_token), [Verdict::Postpone, Verdict::Postpone]);
        for name in ["cp", "unregistered", "kubernetes", "Kubernetes", "*.default", "192.0.2.1"] {
            assert!(is_denied("bootstrap:abcdef", name, &[]), "{name}");
        }
        assert!(is_denied("bootstrap:abcdef", "new", &["new"]));
    }

    #[test]
    fn a_node_gets_only_its_own_name_and_addresses() {
        assert_eq!(verdict("node:live", "live", &[]), Verdict::Approve);
        assert_eq!(verdict("node:live", "live", &["live", "192.0.2.7"]), Verdict::Approve);
        assert_eq!(verdict("node:live", "live", &["192.0.2.9"]), Verdict::Postpone);
        assert_eq!(verdict("node:liar", "liar", &["192.0.2.8"]), Verdict::Postpone);
        assert!(is_denied("node:live", "dead", &[]));
        for host in ["dead", "example.org", "192.0.2.1", "192.0.2.2", "10.96.0.1", "127.0.0.1"] {
            assert!(is_denied("node:live", "live", &["live", host]), "{host}");
        }
    }
}
