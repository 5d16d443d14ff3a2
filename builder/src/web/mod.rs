//! HTTP as kimg speaks it: with the site's authorities, patiently, and keeping logins to itself.

mod download;
mod mirrors;
mod retry;

use std::collections::BTreeMap;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
pub use download::{Expected, download};
pub use mirrors::Mirrors;
use reqwest::Certificate;
use reqwest::blocking::{Client, Request, Response};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, LOCATION};
use reqwest::redirect::Policy;
pub use retry::{Failure, Pause, Refusal, retry};
use url::Url;

use crate::problem::Problem;

/// Transfers wait on the network, not on processors.
pub const CONNECTIONS: usize = 16;

const MAX_REDIRECTS: usize = 10;

pub struct Web {
    ca: Option<PathBuf>,
    timeout: Duration,
    /// By the authorities that they trust besides the system's.
    clients: Mutex<BTreeMap<Vec<PathBuf>, Client>>,
}

impl Web {
    pub fn new(ca: Option<PathBuf>, timeout: Duration) -> Self {
        Self { ca, timeout, clients: Mutex::default() }
    }

    /// A client that also trusts the authorities in the files `cas`.
    pub fn client(&self, mut cas: Vec<PathBuf>) -> Result<Client> {
        cas.extend(self.ca.clone());
        let mut clients = self.clients.lock().expect("no panic under the lock");
        if let Some(client) = clients.get(&cas) {
            return Ok(client.clone());
        }
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange; hashes guard downloads"
        )]
        let _already_installed = rustls::crypto::ring::default_provider().install_default();
        let authorities = cas.iter().map(|file| read_ca(file)).collect::<Result<Vec<_>>>()?;
        let client = Client::builder()
            .user_agent(concat!("kimg/", env!("CARGO_PKG_VERSION")))
            .timeout(self.timeout)
            .redirect(Policy::none())
            .tls_certs_merge(authorities.into_iter().flatten())
            .build()?;
        Ok(clients.entry(cas).or_insert(client).clone())
    }

    pub fn get(&self, url: &str, headers: HeaderMap) -> Result<Response, Failure> {
        let client = self.client(Vec::new())?;
        send(&client, client.get(url).headers(headers).build().map_err(failure)?)
    }
}

fn read_ca(file: &Path) -> Result<Vec<Certificate>> {
    let read = || {
        let certificates = Certificate::from_pem_bundle(&fs_err::read(file)?)?;
        ensure!(!certificates.is_empty(), "it holds no certificate");
        Ok(certificates)
    };
    read().with_context(|| {
        Problem::new(format!("cannot use the authority {}", file.display()))
            .hint("give a file of certificates in PEM")
    })
}

/// Follows redirects, and takes neither a login nor a body along to another origin.
pub fn send(client: &Client, mut request: Request) -> Result<Response, Failure> {
    for _ in 0..=MAX_REDIRECTS {
        let again = request.try_clone();
        let response = client.execute(request).map_err(failure)?;
        let elsewhere = location(&response).filter(|_| response.status().is_redirection());
        let may_follow = |(again, url): &(Request, Url)| {
            let keeps_method = matches!(response.status().as_u16(), 307 | 308);
            again.method().is_safe() || keeps_method && url.origin() == again.url().origin()
        };
        let Some((again, url)) = again.zip(elsewhere).filter(may_follow) else {
            return Ok(response);
        };
        request = again;
        if url.origin() != request.url().origin() {
            request.headers_mut().remove(AUTHORIZATION);
        }
        *request.url_mut() = url;
    }
    Err(anyhow!("the server redirects over {MAX_REDIRECTS} times").into())
}

pub fn header(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

pub fn location(response: &Response) -> Option<Url> {
    response.url().join(header(response, LOCATION)?).ok()
}

fn failure(error: reqwest::Error) -> Failure {
    // A redirect's URL may be signed, and a mirror's may hold a login.
    let error = error.without_url();
    if is_about_a_certificate(&error) {
        let hint = "if its authority is a private one, name that as `ca` in kimg's config";
        let problem = Problem::new("the server is not trusted").hint(hint);
        return Failure::Final(anyhow!(error).context(problem));
    }
    if error.is_builder() { Failure::Final(error.into()) } else { Failure::passing(error) }
}

pub fn is_about_a_certificate(error: &(dyn Error + 'static)) -> bool {
    // The `source` of an I/O error skips the error that it wraps.
    let cause = match error.downcast_ref::<std::io::Error>() {
        Some(error) => error.get_ref().map(|wrapped| wrapped as _),
        None => error.source(),
    };
    matches!(error.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
        || cause.is_some_and(is_about_a_certificate)
}
