//! Single requests to a metadata service, to a cloud's API, or for an `#include`.

use std::io::Read;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use kimg_firstboot::config::user_data::MAX_UNPACKED;
use kimg_firstboot::sigv4::Headers;
use ureq::SendBody;
use ureq::config::Config;
use ureq::http::{Request, StatusCode, Uri};
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};

use crate::system;

const TIMEOUT: Duration = Duration::from_secs(60);
const TRUSTED: &str = "/etc/ssl/certs/ca-certificates.crt";

pub enum Reply {
    Found(Vec<u8>),
    Absent,
    /// Worth asking again, for this reason.
    Unavailable(String),
}

impl Reply {
    pub fn text(self) -> Result<String> {
        match self {
            Self::Found(bytes) => Ok(String::from_utf8(bytes)?),
            Self::Absent => bail!("404 Not Found"),
            Self::Unavailable(why) => bail!(why),
        }
    }
}

pub struct Url {
    uri: Uri,
    /// In DER. If given, no other is trusted.
    authority: Option<Vec<u8>>,
}

impl Url {
    pub fn parse(text: &str) -> Result<Self> {
        let uri = text.parse::<Uri>().ok().filter(|uri| uri.host().is_some());
        Ok(Self { uri: uri.context("the URL is malformed")?, authority: None })
    }

    pub fn trusting(self, authority: &str) -> Result<Self> {
        let der = BASE64_URL_SAFE_NO_PAD.decode(authority).context("`ca=` is not base64url")?;
        Ok(Self { authority: Some(der), ..self })
    }

    /// All that may be shown of it, since a path or a query can be a credential.
    pub fn host(&self) -> &str {
        self.uri.host().unwrap_or_default()
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        addresses_of(&self.uri)
    }

    pub fn send(&self, method: &str, headers: &[(&str, &str)]) -> Result<Reply> {
        let mut nothing = std::io::empty();
        self.exchange(method, headers, (method != "GET").then_some((&mut nothing, 0)), TIMEOUT)
    }

    /// With headers that have been signed.
    pub fn send_signed(
        &self,
        method: &str,
        headers: &Headers,
        body: (&mut dyn Read, u64),
        timeout: Duration,
    ) -> Result<String> {
        let headers: Vec<_> = headers.iter().map(|(name, value)| (*name, value.as_str())).collect();
        self.exchange(method, &headers, Some(body), timeout)?.text()
    }

    pub fn post(&self, body: &str) -> Result<Reply> {
        self.exchange("POST", &[], Some((&mut body.as_bytes(), body.len() as u64)), TIMEOUT)
    }

    /// A request with headers follows no redirect, which would hand a token to another host.
    pub fn exchange(
        &self,
        method: &str,
        headers: &[(&str, &str)],
        body: Option<(&mut dyn Read, u64)>,
        timeout: Duration,
    ) -> Result<Reply> {
        let config = crate::api::client()
            .timeout_connect(Some(Duration::from_secs(3)))
            .timeout_global(Some(timeout))
            .max_redirects(if headers.is_empty() { 5 } else { 0 })
            .tls_config(tls(self.authority.as_deref())?);
        let agent = ureq::Agent::with_parts(config.build(), DefaultConnector::new(), Getent);
        let request = Request::builder().method(method).uri(&self.uri);
        let request = headers.iter().fold(request, |it, (name, value)| it.header(*name, *value));
        let response = match body {
            Some((body, len)) => {
                agent.run(request.header("Content-Length", len).body(SendBody::from_reader(body))?)
            }
            None => agent.run(request.body(SendBody::none())?),
        };
        let reply = response.and_then(|mut response| match response.status() {
            StatusCode::OK => {
                let body = response.body_mut().with_config().limit(MAX_UNPACKED as u64);
                body.read_to_vec().map(Reply::Found)
            }
            StatusCode::NOT_FOUND => Ok(Reply::Absent),
            status => Ok(Reply::Unavailable(status.to_string())),
        });
        match reply {
            Err(ureq::Error::BodyExceedsLimit(_)) => bail!("{} sent over 4 MiB", self.host()),
            Err(ureq::Error::BadUri(_)) => bail!("{} redirects to a malformed URL", self.host()),
            Err(error) => Ok(Reply::Unavailable(error.to_string())),
            Ok(reply) => Ok(reply),
        }
    }
}

fn tls(authority: Option<&[u8]>) -> Result<TlsConfig> {
    let roots = match authority {
        Some(der) => RootCerts::from([Certificate::from_der(der).to_owned()]),
        None => systems_roots()?,
    };
    let config =
        TlsConfig::builder().unversioned_rustls_crypto_provider(kimg_firstboot::remote::crypto());
    Ok(config.root_certs(roots).build())
}

fn systems_roots() -> Result<RootCerts> {
    let bundle = system::read_if_present(TRUSTED)?.unwrap_or_default();
    let roots = parse_pem(&bundle).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    Ok(RootCerts::from(roots))
}

fn addresses_of(uri: &Uri) -> Vec<SocketAddr> {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 });
    system::look_up(host).into_iter().map(|address| (address, port).into()).collect()
}

#[derive(Debug)]
struct Getent;

impl Resolver for Getent {
    fn resolve(
        &self,
        uri: &Uri,
        _: &Config,
        _: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let mut found = self.empty();
        addresses_of(uri).into_iter().take(8).for_each(|address| found.push(address));
        if found.is_empty() { Err(ureq::Error::HostNotFound) } else { Ok(found) }
    }
}
