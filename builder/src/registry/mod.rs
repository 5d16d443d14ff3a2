//! A client of OCI and Docker registries.

mod auth;
mod docker_config;
mod pull;
mod push;

use std::collections::HashMap;
use std::io::Read;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow};
pub use push::{Blob, Delivery};
use reqwest::StatusCode;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{AUTHORIZATION, HeaderValue};
use serde_json::Value;
use url::{Host, Url};

use self::auth::{Auth, Challenge};
use crate::recipe::{DOCKER_HUB, Repository};
use crate::web::{self, Failure, Refusal, Web};

/// The token got for the first may run out on its way.
const MAX_CHALLENGES: usize = 2;

/// The registries met so far, with their connections and tokens.
#[derive(Default)]
pub struct Registries(Mutex<HashMap<Url, Arc<Registry>>>);

struct Registry {
    client: Client,
    auth: Auth,
    /// Of the API, ending in `/v2/`.
    root: Mutex<Root>,
}

enum Root {
    Known(Url),
    /// As with Docker, a registry on loopback may turn out to speak plain HTTP.
    Presumed(Url),
}

/// A repository that can be asked.
pub struct Remote {
    registry: Arc<Registry>,
    path: String,
}

impl Registries {
    pub fn open(
        &self,
        web: &Web,
        Repository { scheme, host, path }: &Repository,
    ) -> Result<Remote> {
        let server = if host == DOCKER_HUB { "registry-1.docker.io" } else { host };
        let url = Url::parse(&format!("{}://{server}/v2/", scheme.as_deref().unwrap_or("https")))?;
        let mut known = self.0.lock().expect("no panic under the lock");
        if !known.contains_key(&url) {
            let client = web.client(docker_config::authorities(host))?;
            let may_be_plain = scheme.is_none() && is_on_loopback(&url);
            let root = if may_be_plain { Root::Presumed } else { Root::Known }(url.clone());
            let registry = Registry { client, auth: Auth::new(host), root: root.into() };
            known.insert(url.clone(), Arc::new(registry));
        }
        Ok(Remote { registry: known[&url].clone(), path: path.clone() })
    }
}

fn is_on_loopback(url: &Url) -> bool {
    url.host().is_some_and(|host| match host {
        Host::Domain(name) => name == "localhost",
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.is_loopback(),
    })
}

impl Registry {
    fn root(&self) -> Result<Url, Failure> {
        let mut root = self.root.lock().expect("no panic under the lock");
        let secure = match &*root {
            Root::Known(url) => return Ok(url.clone()),
            Root::Presumed(url) => url.clone(),
        };
        let plain: Url = secure.as_str().replacen("https", "http", 1).parse()?;
        let ping = |url: &Url| web::send(&self.client, self.client.get(url.clone()).build()?);
        // A TLS server answers plain HTTP with 400, if at all.
        let is_plain = || ping(&plain).is_ok_and(|it| it.status() != StatusCode::BAD_REQUEST);
        let url = match ping(&secure) {
            Ok(_) => secure,
            Err(Failure::Passing(..)) if is_plain() => plain,
            Err(failure) => return Err(failure),
        };
        *root = Root::Known(url.clone());
        Ok(url)
    }

    /// Sends what `build` makes of the API's root, with a pass for `scopes` if one is asked for.
    fn send(
        &self,
        scopes: &[String],
        build: impl Fn(&Client, &Url) -> Result<RequestBuilder>,
    ) -> Result<Response, Failure> {
        let root = self.root()?;
        let is_own = |url: &Url| url.origin() == root.origin();
        let attempt = |pass: &Option<HeaderValue>| {
            let mut request = build(&self.client, &root)?.build()?;
            if let Some(pass) = pass.clone().filter(|_| is_own(request.url())) {
                request.headers_mut().insert(AUTHORIZATION, pass);
            }
            web::send(&self.client, request)
        };
        let mut pass = self.auth.pass(&self.client, scopes)?;
        let mut response = attempt(&pass)?;
        for _ in 0..MAX_CHALLENGES {
            // A challenge from another origin could send the login anywhere.
            let Some(challenge) = Challenge::of(&response).filter(|_| is_own(response.url()))
            else {
                break;
            };
            let renewed = self.auth.answer(&self.client, challenge, scopes, pass.clone())?;
            if renewed == pass {
                break;
            }
            drain(response);
            (response, pass) = (attempt(&renewed)?, renewed);
        }
        match response.status().as_u16() {
            401 | 403 if is_own(response.url()) => Err(self.auth.denial(refusal(response))),
            400 | 405 | 413 | 415 => Err(refusal(response).into()),
            _ => Ok(response),
        }
    }
}

/// The start of a body. A short one is read to its end, which frees its connection for reuse.
fn drain(response: Response) -> Vec<u8> {
    let mut body = Vec::new();
    let _what_came_will_do = response.take(16 << 10).read_to_end(&mut body);
    body
}

/// The status, with the registry's own words if it has any.
fn refusal(response: Response) -> anyhow::Error {
    let status = Refusal(response.status());
    let body: Value = serde_json::from_slice(&drain(response)).unwrap_or_default();
    match body["errors"][0]["message"].as_str() {
        Some(message) => anyhow!("{}", message.escape_debug()).context(status),
        None => status.into(),
    }
}

impl Remote {
    fn scope(&self, actions: &str) -> String {
        scope(&self.path, actions)
    }

    fn url(&self, root: &Url, rest: &str) -> String {
        format!("{root}{}/{rest}", self.path)
    }
}

fn scope(repository: &str, actions: &str) -> String {
    format!("repository:{repository}:{actions}")
}
