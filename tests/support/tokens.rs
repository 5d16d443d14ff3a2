//! A token service, whose signatures a real registry checks.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::registry::{PASSWORD, USER, encoded_login};
use crate::server::{Reply, Request, Server};
use crate::shell;

pub const REFRESH_TOKEN: &str = "an-identity-to-keep";
const NAME: &str = "tests";

pub struct Tokens {
    pub server: Server,
    to_expire: Arc<AtomicUsize>,
    folder: TempDir,
}

impl Tokens {
    pub(crate) fn start() -> Self {
        let (folder, to_expire) = (TempDir::new().unwrap(), Arc::new(AtomicUsize::new(0)));
        let certificate = shell(
            folder.path(),
            "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out certificate -subj /CN=tokens
            openssl x509 -in certificate -outform DER | base64 -w0",
        );
        let (keys, expiring) = (folder.path().to_owned(), to_expire.clone());
        let server = Server::new(move |request| {
            let Some(access) = grant(request) else { return Reply::status(401) };
            let is_expired = expiring.try_update(Relaxed, Relaxed, |it| it.checked_sub(1)).is_ok();
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
            let end = if is_expired { now - 900 } else { now + 900 };
            let claims = json!({ "iss": NAME, "aud": NAME, "exp": end, "access": access });
            let key = if request.body.is_empty() { "token" } else { "access_token" };
            Reply::whole(json!({ key: sign(&claims, &certificate, &keys) }).to_string())
        });
        Self { server, to_expire, folder }
    }

    /// The next `count` tokens will have expired by the time that they are used.
    pub fn expire_next(&self, count: usize) {
        self.to_expire.store(count, Relaxed);
    }

    pub(crate) fn registry_settings(&self) -> Value {
        json!({ "token": {
            "realm": format!("{}/token", self.server.url), "service": NAME, "issuer": NAME,
            "rootcertbundle": self.folder.path().join("certificate"),
        } })
    }
}

/// The user gets all that is asked, and a stranger may read what is under `public/`.
fn grant(request: &Request) -> Option<Vec<Value>> {
    let query = request.path.split_once('?').map_or(&*request.body, |(_, query)| query);
    let query = query.replace("%3A", ":").replace("%2F", "/").replace("%2C", ",");
    let values = |key| query.split('&').filter_map(move |pair| pair.strip_prefix(key));
    let is_user = match (request.headers.get("authorization"), values("refresh_token=").next()) {
        // containerd sends its login in the form.
        (None, None) => values("username=").eq([USER]) && values("password=").eq([PASSWORD]),
        (Some(login), _) if *login == format!("Basic {}", encoded_login()) => true,
        (_, Some(REFRESH_TOKEN)) => true,
        _ => return None,
    };
    let scopes = values("scope=").flat_map(|scopes| scopes.split('+'));
    let access = scopes.filter_map(|scope| {
        let (name, actions) = scope.strip_prefix("repository:")?.split_once(':')?;
        let mut actions: Vec<_> = actions.split(',').collect();
        actions.retain(|action| is_user || *action == "pull" && name.starts_with("public/"));
        Some(json!({ "type": "repository", "name": name, "actions": actions }))
    });
    Some(access.collect())
}

fn sign(claims: &Value, certificate: &str, keys: &Path) -> String {
    let header = json!({ "typ": "JWT", "alg": "RS256", "x5c": [certificate] });
    let text = [&header, claims].map(|it| BASE64_URL_SAFE_NO_PAD.encode(it.to_string())).join(".");
    let sign =
        format!("printf %s {text} | openssl dgst -sha256 -sign key | basenc --base64url -w0");
    format!("{text}.{}", shell(keys, &sign).trim_end_matches('='))
}
