//! The floating address. A control plane holds it for as long as it renews a Lease through its own
//! API server, which thus is up and has a quorum behind it.

use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::host::address;
use crate::node::Node;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
const LEASE: &str = "kimg-floating-address";

const RENEW_EVERY: Duration = Duration::from_secs(2);
/// The kernel drops the address by itself, so a holder that hangs or is cut off cannot keep it.
const HOLD_FOR: Duration = Duration::from_secs(6);
const TAKE_AFTER: Duration = Duration::from_secs(8);

/// The Lease's latest version, and when this node first saw it. No two clocks are ever compared.
#[derive(Default)]
struct Sighting(Option<(Value, Instant)>);

impl Sighting {
    fn may_claim(&mut self, lease: &Value, own: &str, now: Instant) -> bool {
        let version = &lease["metadata"]["resourceVersion"];
        self.0.take_if(|(seen, _)| seen != version);
        let (_, since) = self.0.get_or_insert((version.clone(), now));
        lease["spec"]["holderIdentity"] == own || now - *since >= TAKE_AFTER
    }
}

pub fn contend(node: &Node, floating: Ipv4Addr) -> ! {
    let (mut sighting, mut last_news) = (Sighting::default(), String::new());
    loop {
        let began = Instant::now();
        let outcome = claim(node, &mut sighting).and_then(|is_holder| {
            if !is_holder {
                return Ok("left to another control plane");
            }
            address::hold(node.link, floating, HOLD_FOR.saturating_sub(began.elapsed()))?;
            Ok("held by this node")
        });
        let news = outcome.map_or_else(|error| format!("{error:#}"), String::from);
        if news != last_news {
            eprintln!("floating address: {news}");
            last_news = news;
        }
        sleep(RENEW_EVERY.saturating_sub(began.elapsed()));
    }
}

/// Of two that write at once, the API server refuses one.
fn claim(node: &Node, sighting: &mut Sighting) -> Result<bool> {
    let api = super::connect(node)?.within(RENEW_EVERY);
    // The API insists on microseconds.
    let now = OffsetDateTime::now_utc().replace_nanosecond(0)?.format(&Rfc3339)?;
    let spec = json!({ "holderIdentity": node.name, "renewTime": now.replace('Z', ".000000Z") });
    let path = format!("{LEASES}/{LEASE}");
    match api.get(&path)? {
        None => {
            api.write("POST", LEASES, &json!({ "metadata": { "name": LEASE }, "spec": spec }))?
        }
        Some(mut lease) if sighting.may_claim(&lease, node.name.as_str(), Instant::now()) => {
            lease["spec"] = spec;
            api.write("PUT", &path, &lease)?
        }
        Some(_) => return Ok(false),
    };
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lease_that_nobody_renews_is_taken() {
        let (mut sighting, start) = (Sighting::default(), Instant::now());
        let mut may_claim = |holder: &str, version: &str, second| {
            let lease = json!({
                "metadata": { "resourceVersion": version },
                "spec": { "holderIdentity": holder },
            });
            sighting.may_claim(&lease, "own", start + Duration::from_secs(second))
        };
        assert!(may_claim("own", "1", 0));
        assert!(!may_claim("other", "2", 100));
        assert!(!may_claim("other", "3", 107) && !may_claim("other", "3", 114));
        assert!(may_claim("other", "3", 115));
    }
}
