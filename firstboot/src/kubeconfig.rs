//! Kubeconfig files.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::config::JoinToken;
use crate::layout::AGENT;
use crate::pki::{Certificate, Identity};

/// The group that a binding makes cluster administrators. Unlike `system:masters`, it can be revoked.
pub const ADMINS: &str = "kimg:admins";

pub const CREDENTIAL_API: &str = "client.authentication.k8s.io/v1";

pub struct Kubeconfig<'a> {
    pub cluster: &'a str,
    pub server: String,
    pub ca: &'a Certificate,
}

impl Kubeconfig<'_> {
    /// One that stands alone, and so can be copied.
    pub fn embedding(&self, user: &str, identity: &Identity) -> String {
        let credentials = json!({
            "client-certificate-data": BASE64_STANDARD.encode(identity.certificate.pem()),
            "client-key-data": BASE64_STANDARD.encode(identity.key.pem()),
        });
        self.render(user, credentials)
    }

    /// One that names its credentials' files, which clients read again when they change.
    pub fn referring(&self, user: &str, certificate: &str, key: &str) -> String {
        self.render(user, json!({ "client-certificate": certificate, "client-key": key }))
    }

    /// One that has the agent print its credentials. Unlike files, which a client looks at every five
    /// minutes, these say when to ask again.
    pub fn renewing(&self, user: &str, certificate: &str, key: &str) -> String {
        let exec = json!({
            "apiVersion": CREDENTIAL_API,
            "command": AGENT,
            "args": ["credential", certificate, key],
            "interactiveMode": "Never",
        });
        self.render(user, json!({ "exec": exec }))
    }

    pub fn with_token(&self, user: &str, token: &JoinToken) -> String {
        self.render(user, json!({ "token": token.text() }))
    }

    /// One for a pod, which finds its service account's token in the usual place.
    pub fn for_pod(&self, user: &str) -> String {
        let token = "/var/run/secrets/kubernetes.io/serviceaccount/token";
        self.render(user, json!({ "tokenFile": token }))
    }

    fn render(&self, user: &str, credentials: Value) -> String {
        let Self { cluster, server, ca } = self;
        // Names are qualified so that the files of several clusters can be merged.
        let name = format!("{user}@{cluster}");
        let ca = BASE64_STANDARD.encode(ca.pem());
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{
                "name": cluster,
                "cluster": { "server": server, "certificate-authority-data": ca },
            }],
            "users": [{ "name": name, "user": credentials }],
            "contexts": [{ "name": name, "context": { "cluster": cluster, "user": name } }],
            "current-context": name,
        });
        yaml_serde::to_string(&config).expect("JSON is YAML")
    }
}
