//! The certificates that a node signs for its own components, and their renewal.

use std::collections::BTreeMap;
use std::sync::Mutex;

use anyhow::Result;
use kimg_firstboot::kubeconfig::CREDENTIAL_API;
use kimg_firstboot::pki::{Facts, Key, Subject};
use serde_json::json;
use time::format_description::well_known::Rfc3339;
use time::{Duration, OffsetDateTime};

use crate::node::{Ca, Node, Pair};
use crate::system::{self, PRIVATE, PUBLIC};

/// A worker's kubelet keeps and renews these. Each holds a certificate and its key.
pub const KUBELET_CLIENT: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
pub const KUBELET_SERVER: &str = "/var/lib/kubelet/pki/kubelet-server-current.pem";
pub const KUBELETS: [&str; 2] = [KUBELET_CLIENT, KUBELET_SERVER];

/// By the certificate's path.
static SIGNED: Mutex<BTreeMap<String, Order>> = Mutex::new(BTreeMap::new());

#[derive(Clone)]
pub struct Order {
    pub pair: Pair,
    pub ca: Ca,
    pub subject: Subject,
    /// For one whose holder is slow to notice a new one.
    pub least_lifetime: Duration,
}

impl Order {
    pub fn fill(&self, node: &Node) -> Result<()> {
        let mut signed = SIGNED.lock().unwrap();
        let lifetime = node.certificate_lifetime().max(self.least_lifetime);
        let identity = node.issue(self.ca, &self.subject, key_at(&self.pair.key)?, lifetime)?;
        system::write(&self.pair.certificate, identity.certificate.pem(), PUBLIC)?;
        signed.insert(self.pair.certificate.clone(), self.clone());
        Ok(())
    }
}

/// Every component reads its files again by itself.
pub fn renew(node: &Node) -> Result<()> {
    let orders = SIGNED.lock().unwrap().clone();
    let now = OffsetDateTime::now_utc();
    // The API server drops its connections to kubelets whenever their client certificate changes.
    let is_fresh = |Order { pair, least_lifetime: least, .. }: &Order| {
        let left = end_of(&pair.certificate).map(|end| end - now);
        *least > node.certificate_lifetime()
            && left.is_some_and(|it| (*least / 2i32..=*least).contains(&it))
    };
    orders.values().filter(|order| !is_fresh(order)).try_for_each(|order| order.fill(node))
}

pub fn end_of(path: &str) -> Option<OffsetDateTime> {
    Some(Facts::of_pem(&std::fs::read(path).ok()?).ok()?.end)
}

pub fn first_end() -> Option<OffsetDateTime> {
    let signed = SIGNED.lock().unwrap();
    signed.keys().map(String::as_str).chain(KUBELETS).filter_map(end_of).min()
}

/// A key is kept if it is whole, so that a running server never reads half of a new pair.
fn key_at(path: &str) -> Result<Key> {
    let pem = system::read_if_present(path)?.and_then(|bytes| String::from_utf8(bytes).ok());
    if let Some(key) = pem.and_then(|pem| Key::try_from(pem).ok()) {
        return Ok(key);
    }
    let key = Key::generate()?;
    system::write(path, key.pem(), PRIVATE)?;
    Ok(key)
}

/// For client-go, which is to ask again when half the time that is left has passed.
pub fn credential(certificate: &str, key: &str) -> Result<String> {
    let (pem, now) = (fs_err::read_to_string(certificate)?, OffsetDateTime::now_utc());
    let again = now
        + ((Facts::of_pem(pem.as_bytes())?.end - now) / 2i32)
            .clamp(Duration::SECOND, Duration::HOUR);
    let status = json!({
        "clientCertificateData": pem,
        "clientKeyData": fs_err::read_to_string(key)?,
        "expirationTimestamp": again.replace_nanosecond(0)?.format(&Rfc3339)?,
    });
    Ok(json!({ "apiVersion": CREDENTIAL_API, "kind": "ExecCredential", "status": status })
        .to_string())
}
