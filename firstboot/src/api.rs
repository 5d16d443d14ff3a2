//! A client for the few things that the agent asks of the API server, and of etcd.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::JoinToken;
use kimg_firstboot::pki::{Certificate, Identity};
use kimg_firstboot::remote::crypto;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::CertifiedKey;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc2822;
use ureq::Body;
use ureq::config::ConfigBuilder;
use ureq::http::{Request, Response, StatusCode};
use ureq::tls::{self, ClientCert, PrivateKey, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// How long a watch lasts before all is listed afresh.
const WATCH: Duration = Duration::from_secs(300);

/// The settings for talking to this node's own services.
pub fn client() -> ConfigBuilder<AgentScope> {
    let timeout = Some(Duration::from_secs(30));
    ureq::Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(timeout)
}

pub fn answers_well(url: &str) -> bool {
    let client = client().timeout_global(Some(Duration::from_secs(3)));
    client.build().new_agent().get(url).call().is_ok_and(|reply| reply.status().is_success())
}

/// The objects of one kind, by `NAME` or `NAMESPACE/NAME`.
pub type Objects<T> = BTreeMap<String, T>;

pub enum Credentials<'a> {
    None,
    Token(&'a JoinToken),
    /// A certificate and its key.
    Pem(String),
}

impl Credentials<'_> {
    pub fn of(identity: &Identity) -> Self {
        Self::Pem([identity.certificate.pem(), identity.key.pem()].concat())
    }
}

pub struct Api {
    client: ureq::Agent,
    server: String,
    token: Option<JoinToken>,
    timeout: Duration,
}

impl Api {
    pub fn new(server: String, ca: &Certificate, credentials: Credentials) -> Result<Self> {
        let parse = |pem: &str| tls::Certificate::from_pem(pem.as_ref());
        let (token, certificate) = match credentials {
            Credentials::None => (None, None),
            Credentials::Token(token) => (Some(token.clone()), None),
            Credentials::Pem(pem) => {
                // ureq would panic at a pair that rustls cannot use.
                let chain = vec![CertificateDer::from_pem_slice(pem.as_ref())?];
                CertifiedKey::from_der(chain, PemObject::from_pem_slice(pem.as_ref())?, &crypto())?;
                let key = PrivateKey::from_pem(pem.as_ref())?;
                (None, Some(ClientCert::new_with_certs(&[parse(&pem)?], key)))
            }
        };
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(crypto())
            .root_certs(RootCerts::new_with_certs(&[parse(ca.pem())?]))
            .client_cert(certificate);
        // A node holds a dozen connections, and the default buffers are 256 KiB for each.
        let config = client().input_buffer_size(32 << 10).output_buffer_size(32 << 10);
        let client = config.tls_config(tls.build()).build().new_agent();
        Ok(Self { client, server, token, timeout: Duration::from_secs(30) })
    }

    pub fn within(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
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

    /// What the server's clock shows.
    pub fn time(&self) -> Result<OffsetDateTime> {
        let response = self.call("GET", "/livez", "", self.timeout)?;
        let date = response.headers().get("date").context("the server tells no time")?;
        Ok(OffsetDateTime::parse(date.to_str()?, &Rfc2822)?)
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
        object_in(self.insist("PATCH", &url, object)?)
            .with_context(|| format!("cannot apply {path}"))
    }

    /// Leaves an object that exists as it is.
    pub fn create(&self, path: &str, object: &Value) -> Result<()> {
        match self.insist("POST", path, object)? {
            (StatusCode::CONFLICT, _) => Ok(()),
            reply => object_in(reply).map(drop).with_context(|| format!("cannot add to {path}")),
        }
    }

    /// For the operator, who is given the status code and the object as they come.
    pub fn relay(&self, method: &str, path: &str, object: &Value) -> Result<(u16, Value)> {
        let body = if object.is_null() { String::new() } else { object.to_string() };
        let (status, text) = self.send(method, path, &body)?;
        Ok((status.as_u16(), serde_json::from_str(&text).unwrap_or(text.into())))
    }

    pub fn delete(&self, path: &str) -> Result<()> {
        match self.send("DELETE", path, "")? {
            (StatusCode::NOT_FOUND, _) => Ok(()),
            reply => object_in(reply).map(drop).with_context(|| format!("cannot delete {path}")),
        }
    }

    /// For requests that do no harm twice, since a server that has just started may be swamped.
    fn insist(&self, method: &str, path: &str, object: &Value) -> Result<(StatusCode, String)> {
        let attempt = || self.send(method, path, &object.to_string());
        let mut reply = attempt();
        for seconds in [1, 2, 4, 8] {
            if reply.as_ref().is_ok_and(|(status, _)| !may_pass(*status)) {
                break;
            }
            thread::sleep(Duration::from_secs(seconds));
            reply = attempt();
        }
        reply
    }

    pub fn write(&self, method: &str, path: &str, object: &Value) -> Result<Value> {
        object_in(self.send(method, path, &object.to_string())?)
    }

    /// Gives the objects, and the version from which to watch them.
    pub fn list<T: DeserializeOwned>(&self, path: &str) -> Result<(Objects<T>, String)> {
        let list: List<T> = serde_json::from_reader(self.stream("GET", path, self.timeout)?)?;
        let objects = list.items.into_iter().map(|Named(name, object)| (name, object));
        Ok((objects.collect(), list.metadata.resource_version))
    }

    /// Shows `react` the objects, and again when they change in a way that `T` can see, for some
    /// minutes. It sees all that changed while it ran at once, so it keeps up with any burst.
    pub fn watch<T: DeserializeOwned + PartialEq + Send + 'static>(
        &self,
        path: &str,
        mut react: impl FnMut(&Objects<T>) -> Result<()>,
    ) -> Result<()> {
        let (mut objects, version) = self.list(path)?;
        react(&objects)?;
        let separator = if path.contains('?') { '&' } else { '?' };
        let query = format!("watch=1&resourceVersion={version}&timeoutSeconds={}", WATCH.as_secs());
        let stream =
            self.stream("GET", &format!("{path}{separator}{query}"), WATCH + self.timeout)?;
        let (sender, changes) = mpsc::channel();
        thread::spawn(move || {
            stream.lines().try_for_each(|line| sender.send(change_in(line)).ok())
        });
        for first in &changes {
            let (began, mut has_changed) = (Instant::now(), false);
            for change in [first].into_iter().chain(changes.try_iter()) {
                let (name, object): (String, Option<T>) = change?;
                has_changed |= objects.get(&name) != object.as_ref();
                match object {
                    Some(object) => objects.insert(name, object),
                    None => objects.remove(&name),
                };
            }
            if has_changed {
                react(&objects)?;
                // However large the cluster, this leaves the API server most of its time.
                thread::sleep((2 * began.elapsed()).min(Duration::from_secs(2)));
            }
        }
        Ok(())
    }

    pub fn stream(
        &self,
        method: &str,
        path: &str,
        timeout: Duration,
    ) -> Result<impl BufRead + Send + use<>> {
        let response = self.call(method, path, if method == "GET" { "" } else { "{}" }, timeout)?;
        ensure!(response.status().is_success(), "cannot get {path}: {}", response.status());
        Ok(BufReader::new(response.into_body().into_reader()))
    }

    fn send(&self, method: &str, path: &str, body: &str) -> Result<(StatusCode, String)> {
        let mut response = self.call(method, path, body, self.timeout)?;
        Ok((response.status(), response.body_mut().read_to_string()?))
    }

    fn call(
        &self,
        method: &str,
        path: &str,
        body: &str,
        timeout: Duration,
    ) -> Result<Response<Body>> {
        let mut request = Request::builder().method(method).uri(format!("{}{path}", self.server));
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {}", token.text()));
        }
        let kind = match method {
            "PATCH" if path.contains("fieldManager=") => "application/apply-patch+yaml",
            "PATCH" => "application/merge-patch+json",
            _ => "application/json",
        };
        let request = request.header("Content-Type", kind).body(body)?;
        let request = self.client.configure_request(request).timeout_global(Some(timeout));
        self.client.run(request.build()).context("the server does not answer")
    }
}

#[derive(Deserialize)]
#[serde(bound = "T: DeserializeOwned")]
struct List<T> {
    metadata: ListMetadata,
    items: Vec<Named<T>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ListMetadata {
    resource_version: String,
}

/// An object is cut down to `T` as soon as it is read, so that a long list takes little memory.
#[derive(Deserialize)]
#[serde(try_from = "Value", bound = "T: DeserializeOwned")]
struct Named<T>(String, T);

impl<T: DeserializeOwned> TryFrom<Value> for Named<T> {
    type Error = anyhow::Error;

    fn try_from(object: Value) -> Result<Self> {
        let name = object["metadata"]["name"].as_str().context("the watch has expired")?;
        let namespace = object["metadata"]["namespace"].as_str();
        let name = namespace.map_or(name.into(), |namespace| format!("{namespace}/{name}"));
        Ok(Self(name, serde_json::from_value(object)?))
    }
}

/// An object's name, and what it has become unless it was deleted.
fn change_in<T: DeserializeOwned>(line: io::Result<String>) -> Result<(String, Option<T>)> {
    let mut event: Value = serde_json::from_str(&line?)?;
    let Named(name, object) = Named::try_from(event["object"].take())?;
    Ok((name, (event["type"] != "DELETED").then_some(object)))
}

/// Of control planes that create one Service together, all but the first find its address taken,
/// and are told that their object is invalid.
fn may_pass(status: StatusCode) -> bool {
    status.is_server_error()
        || [StatusCode::TOO_MANY_REQUESTS, StatusCode::UNPROCESSABLE_ENTITY].contains(&status)
}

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
