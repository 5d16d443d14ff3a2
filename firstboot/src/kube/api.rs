//! A client for the few things that the agent asks of the API server.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kimg_firstboot::pki::{Certificate, Identity};
use serde_json::Value;
use ureq::config::ConfigBuilder;
use ureq::http::{Request, StatusCode};
use ureq::tls::{self, ClientCert, PrivateKey, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

use super::LOCAL_API;

/// The settings for talking to this node's own services.
pub fn client() -> ConfigBuilder<AgentScope> {
    let timeout = Some(Duration::from_secs(30));
    ureq::Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(timeout)
}

pub struct Api(ureq::Agent);

impl Api {
    pub fn new(ca: &Certificate, identity: &Identity) -> Result<Self> {
        let parse =
            |certificate: &Certificate| tls::Certificate::from_pem(certificate.pem().as_ref());
        let key = PrivateKey::from_pem(identity.key.pem().as_ref())?;
        #[allow(deprecated, reason = "ring has no post-quantum key exchange; this is loopback")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(provider))
            .root_certs(RootCerts::new_with_certs(&[parse(ca)?]))
            .client_cert(Some(ClientCert::new_with_certs(&[parse(&identity.certificate)?], key)));
        Ok(Self(client().tls_config(tls.build()).build().new_agent()))
    }

    /// Why the server is not ready, if it is not.
    pub fn unready(&self) -> Option<String> {
        match self.send("GET", "/readyz", "") {
            Ok((StatusCode::OK, _)) => None,
            Ok((_, checks)) => {
                let failing = checks.lines().filter_map(|line| line.strip_prefix("[-]"));
                Some(
                    failing
                        .filter_map(|line| line.split(' ').next())
                        .collect::<Vec<_>>()
                        .join(", "),
                )
            }
            Err(error) => Some(error.root_cause().to_string()),
        }
    }

    pub fn get(&self, path: &str) -> Result<Option<Value>> {
        match self.send("GET", path, "")? {
            (StatusCode::NOT_FOUND, _) => Ok(None),
            reply => object_in(reply).map(Some).with_context(|| format!("cannot get {path}")),
        }
    }

    /// Server-side apply: sets the fields that `object` has, and leaves others' fields alone.
    pub fn apply(&self, object: &Value) -> Result<Value> {
        let path = path_of(object).context("an object lacks its apiVersion, kind or name")?;
        let url = format!("{path}?fieldManager=kimg&force=true");
        let attempt = || self.send("PATCH", &url, &object.to_string());
        // A server that has just started may be swamped, and applying twice does no harm.
        let mut reply = attempt();
        for seconds in [1, 2, 4, 8] {
            if reply.as_ref().is_ok_and(|(status, _)| !status.is_server_error() && *status != 429) {
                break;
            }
            std::thread::sleep(Duration::from_secs(seconds));
            reply = attempt();
        }
        object_in(reply?).with_context(|| format!("cannot apply {path}"))
    }

    fn send(&self, method: &str, path: &str, body: &str) -> Result<(StatusCode, String)> {
        let request = Request::builder().method(method).uri(format!("{LOCAL_API}{path}"));
        let response = match body {
            "" => self.0.run(request.body(())?),
            _ => self.0.run(request.header("Content-Type", APPLY_PATCH).body(body)?),
        };
        let mut response = response.context("the API server does not answer")?;
        Ok((response.status(), response.body_mut().read_to_string()?))
    }
}

const APPLY_PATCH: &str = "application/apply-patch+yaml";

fn object_in((status, body): (StatusCode, String)) -> Result<Value> {
    let object = serde_json::from_str::<Value>(&body);
    let message = object.as_ref().ok().and_then(|object| object["message"].as_str());
    ensure!(status.is_success(), "{status}: {}", message.unwrap_or(&body));
    Ok(object?)
}

/// Good for kinds whose plural is regular, as all in the agent's own manifests are.
fn path_of(object: &Value) -> Option<String> {
    let version = object["apiVersion"].as_str()?;
    let root = if version.contains('/') { "apis" } else { "api" };
    let namespace = object["metadata"]["namespace"].as_str();
    let scope = namespace.map(|name| format!("/namespaces/{name}")).unwrap_or_default();
    let (kind, name) = (object["kind"].as_str()?, object["metadata"]["name"].as_str()?);
    Some(format!("/{root}/{version}{scope}/{}s/{name}", kind.to_lowercase()))
}
