//! Answers a registry's challenges, with the user's login or with tokens got for it.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use docker_credential::DockerCredential as Login;
use reqwest::StatusCode;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use serde_json::Value;
use url::Url;
use url::form_urlencoded::Serializer;

use super::{docker_config, is_on_loopback};
use crate::problem::Problem;
use crate::web::{self, Failure, Refusal};

const MAX_TOKEN_REPLY: u64 = 1 << 20;

#[derive(Clone)]
pub enum Challenge {
    Basic,
    Bearer(TokenService),
}

#[derive(Clone)]
pub struct TokenService {
    realm: Url,
    service: Option<String>,
    /// What the refused request needed.
    scopes: String,
    /// Whether a login would travel more openly than the registry's own traffic.
    is_exposed: bool,
}

impl Challenge {
    pub fn of(response: &Response) -> Option<Self> {
        if response.status() != StatusCode::UNAUTHORIZED {
            return None;
        }
        let headers = response.headers().get_all(WWW_AUTHENTICATE).into_iter();
        let parsed = headers.filter_map(|it| http_auth::parse_challenges(it.to_str().ok()?).ok());
        let offered: Vec<_> = parsed.flatten().collect();
        let find = |scheme| offered.iter().find(|it| it.scheme.eq_ignore_ascii_case(scheme));
        let Some(bearer) = find("bearer") else { return find("basic").map(|_| Self::Basic) };
        let parameter = |name| {
            let found = bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let realm = response.url().join(&parameter("realm")?).ok()?;
        let is_open = |url: &Url| url.scheme() != "https" && !is_on_loopback(url);
        Some(Self::Bearer(TokenService {
            is_exposed: is_open(&realm) && !is_open(response.url()),
            realm,
            service: parameter("service"),
            scopes: parameter("scope").unwrap_or_default(),
        }))
    }

    /// What of it holds for any request.
    fn in_general(&self) -> Self {
        match self.clone() {
            Self::Basic => Self::Basic,
            Self::Bearer(it) => Self::Bearer(TokenService { scopes: String::new(), ..it }),
        }
    }
}

/// The value of an `Authorization` header, if there is anything to give.
type Pass = Option<HeaderValue>;

pub struct Auth {
    host: String,
    /// Looked up only once the registry asks, since a helper may prompt.
    login: OnceLock<Option<Login>>,
    challenge: Mutex<Option<Challenge>>,
    /// By their scopes. Each has a lock of its own, so that it is fetched once.
    passes: Mutex<HashMap<Vec<String>, Arc<Mutex<Pass>>>>,
}

impl Auth {
    pub fn new(host: &str) -> Self {
        let (login, challenge, passes) = Default::default();
        Self { host: host.to_owned(), login, challenge, passes }
    }

    /// What to send unasked, going by the last challenge.
    pub fn pass(&self, client: &Client, scopes: &[String]) -> Result<Pass, Failure> {
        let known = self.challenge.lock().expect("no panic under the lock").clone();
        known.map_or(Ok(None), |challenge| self.renew(client, &challenge, scopes, None))
    }

    /// What to send after `refused` has met `challenge`.
    pub fn answer(
        &self,
        client: &Client,
        challenge: Challenge,
        scopes: &[String],
        refused: Pass,
    ) -> Result<Pass, Failure> {
        *self.challenge.lock().expect("no panic under the lock") = Some(challenge.in_general());
        self.renew(client, &challenge, scopes, refused)
    }

    pub fn denial(&self, error: anyhow::Error) -> Failure {
        let host = &self.host;
        let cause = match self.login.get() {
            Some(Some(_)) => format!("{host} does not allow it with your login"),
            _ => format!("{host} does not allow it without a login"),
        };
        let hint =
            format!("check the name, and run `docker login {host}` or `podman login {host}`");
        error.context(Problem::new(cause).hint(hint)).into()
    }

    fn renew(
        &self,
        client: &Client,
        challenge: &Challenge,
        scopes: &[String],
        stale: Pass,
    ) -> Result<Pass, Failure> {
        let mut passes = self.passes.lock().expect("no panic under the lock");
        let pass = passes.entry(scopes.to_vec()).or_default().clone();
        drop(passes);
        let mut pass = pass.lock().expect("no panic under the lock");
        if pass.is_none() || *pass == stale {
            let login = self.login.get_or_init(|| docker_config::login(&self.host)).as_ref();
            *pass = match challenge {
                Challenge::Basic => basic(login)?,
                Challenge::Bearer(it) => {
                    Some(self.token(client, it.request(client, scopes, login)?)?)
                }
            };
        }
        Ok(pass.clone())
    }

    fn token(&self, client: &Client, request: RequestBuilder) -> Result<HeaderValue, Failure> {
        let response = web::send(client, request.build()?)?;
        match response.status().as_u16() {
            200 => {}
            400 | 401 | 403 => return Err(self.denial(Refusal(response.status()).into())),
            _ => return Err(Failure::of(&response)),
        }
        let reply = std::io::read_to_string(response.take(MAX_TOKEN_REPLY));
        // A parser's complaint could quote the token.
        let reply: Value =
            serde_json::from_str(&reply.map_err(Failure::passing)?).unwrap_or_default();
        let mut tokens =
            ["token", "access_token"].into_iter().filter_map(|key| reply[key].as_str());
        let token = tokens.find(|it| !it.is_empty()).context("its token service gave no token")?;
        Ok(secret(format!("Bearer {token}"))?)
    }
}

impl TokenService {
    fn request(
        &self,
        client: &Client,
        scopes: &[String],
        login: Option<&Login>,
    ) -> Result<RequestBuilder> {
        if self.is_exposed && login.is_some() {
            let problem = Problem::new("its token service would take your login without TLS");
            return Err(anyhow!(problem.hint("ask its operator for an https:// realm")));
        }
        let scopes: BTreeSet<_> =
            scopes.iter().map(String::as_str).chain(self.scopes.split_whitespace()).collect();
        let service = self.service.iter().map(|service| ("service", service));
        let mut url = self.realm.clone();
        if let Some(Login::IdentityToken(token)) = login {
            let form = Serializer::new(String::new())
                .extend_pairs([("grant_type", "refresh_token"), ("client_id", "kimg")])
                .append_pair("refresh_token", token)
                .append_pair("scope", &Vec::from_iter(scopes).join(" "))
                .extend_pairs(service)
                .finish();
            let form_type = "application/x-www-form-urlencoded";
            return Ok(client.post(url).header(CONTENT_TYPE, form_type).body(form));
        }
        let scopes = scopes.into_iter().map(|scope| ("scope", scope));
        url.query_pairs_mut().extend_pairs(service).extend_pairs(scopes);
        let headers = basic(login)?.into_iter().map(|pass| (AUTHORIZATION, pass));
        Ok(client.get(url).headers(headers.collect()))
    }
}

fn basic(login: Option<&Login>) -> Result<Pass> {
    let Some(Login::UsernamePassword(user, password)) = login else { return Ok(None) };
    secret(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))).map(Some)
}

fn secret(text: String) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(text)?;
    value.set_sensitive(true);
    Ok(value)
}
