//! TLS bootstrap: a worker's kubelet trades the join token for certificates of its own.

use std::path::Path;

use anyhow::Result;
use kimg_firstboot::config::{Component, Invitation, Keys};
use serde_json::json;
use time::format_description::well_known::Rfc3339;
use time::{Duration, OffsetDateTime};

use super::{Server, approval, balancer};
use crate::api::{Api, Credentials};
use crate::certificates::{self, KUBELET_CLIENT, KUBELET_SERVER, KUBELETS};
use crate::node::Node;
use crate::step::Poll;
use crate::{services, system};

/// Less than any error of a time zone, and more than an unsynchronised clock's drift.
const MAX_CLOCK_DIFFERENCE: Duration = Duration::minutes(20);

/// Makes the API accept the token, and each earlier one until its time.
pub fn offer(api: &Api, keys: &Keys) -> Result<()> {
    let former = keys.former_tokens.iter().map(|it| (&it.token, Some(it.until)));
    for (token, until) in former.chain([(&keys.join_token, None)]) {
        let (id, secret) = token.halves();
        let mut data = json!({ "token-id": id, "token-secret": secret, "usage-bootstrap-authentication": "true" });
        if let Some(until) = until {
            data["expiration"] = until.format(&Rfc3339)?.into();
        }
        api.apply(&json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "type": "bootstrap.kubernetes.io/token",
            "metadata": { "name": format!("bootstrap-token-{id}"), "namespace": "kube-system" },
            "stringData": data,
        }))?;
    }
    Ok(())
}

pub fn connect(invitation: &Invitation) -> Result<Api> {
    let token = Credentials::Token(&invitation.join_token);
    Api::new(format!("https://{}", balancer::ADDRESS), &invitation.ca, token)
}

/// Whether to join now. A certificate or a heartbeat from a clock that is later set back would
/// be of no use until the clock had caught up again.
pub fn is_welcome(api: &Api) -> Result<Poll<()>> {
    Ok(match api.get(&format!("{}?limit=1", approval::PATH)).and_then(|_| api.time()) {
        Ok(theirs) => agreement(OffsetDateTime::now_utc() - theirs),
        Err(error) => Poll::Pending(format!("the API to accept the join token ({error:#})")),
    })
}

fn agreement(ahead: Duration) -> Poll<()> {
    if ahead.abs() <= MAX_CLOCK_DIFFERENCE {
        return Poll::Ready(());
    }
    let side = if ahead.is_positive() { "ahead of" } else { "behind" };
    let minutes = ahead.whole_minutes().abs();
    Poll::Pending(format!("a clock to be set: this one is {minutes} minutes {side} the API's"))
}

/// If the whole cluster's clocks were fast, what it signed then is not valid yet. The kubelet
/// notices only a certificate that has expired, and so is made to ask again.
pub fn replace_premature_certificates(node: &Node) -> Result<()> {
    let Ok(file) = std::fs::metadata(KUBELET_CLIENT) else { return Ok(()) };
    let written = OffsetDateTime::from(file.modified()?);
    let is_premature = |now| written > now + MAX_CLOCK_DIFFERENCE;
    let api = || Api::new(Server::Any.url(node), node.config.role.ca(), Credentials::None);
    if is_premature(OffsetDateTime::now_utc()) && is_premature(api()?.time()?) {
        eprintln!("the kubelet's certificates are from the future, so it asks for new ones");
        services::stop(Component::Kubelet)?;
        KUBELETS.into_iter().try_for_each(system::remove)?;
        services::start(&[Component::Kubelet])?;
        services::restart_if_running(&[Component::KubeProxy])?;
    }
    Ok(())
}

/// Also removes what a power cut left empty, which the kubelet would refuse to start with, and
/// what ended while the node was off.
pub fn has_certificate() -> Result<bool> {
    for path in KUBELETS {
        let is_whole = |pem: Vec<u8>| pem.trim_ascii_end().ends_with(b"PRIVATE KEY-----");
        let has_ended =
            certificates::end_of(path).is_some_and(|end| end < OffsetDateTime::now_utc());
        if has_ended || system::read_if_present(path)?.is_some_and(|pem| !is_whole(pem)) {
            fs_err::remove_file(path)?;
        }
    }
    Ok(Path::new(KUBELET_CLIENT).try_exists()?)
}

pub fn is_serving() -> Poll<()> {
    if Path::new(KUBELET_SERVER).exists() {
        return Poll::Ready(());
    }
    Poll::Pending("the kubelet's serving certificate: see `kubectl get csr`".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_in_another_time_zone_is_awaited() {
        let awaited = |minutes| match agreement(Duration::minutes(minutes)) {
            Poll::Ready(()) => String::new(),
            Poll::Pending(awaited) => awaited,
        };
        assert_eq!([-5, 5].map(awaited), ["", ""]);
        assert!(
            awaited(600).contains("600 minutes ahead") && awaited(-30).contains("30 minutes be")
        );
    }
}
