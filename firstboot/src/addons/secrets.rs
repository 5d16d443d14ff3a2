//! Secrets that control planes make: certificates, and logins for registries.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use kimg_firstboot::config::GeneratedSecret;
use kimg_firstboot::pki::{Facts, Key, Subject};
use kimg_firstboot::sha256;
use serde_json::{Value, json};
use time::OffsetDateTime;

use crate::node::Node;

const INPUTS: &str = "kimg/inputs";

/// Gives `secret` its data, unless the one that is `present` still serves. Says whether it did.
pub fn fill(
    secret: &mut Value,
    order: Value,
    present: Option<&Value>,
    node: &Node,
) -> Result<bool> {
    let (inputs, present) = (order.to_string(), present.unwrap_or(&Value::Null));
    let GeneratedSecret { authority, subject, names, files, registry, .. } =
        serde_json::from_value(order)?;
    let encoded = |text: &str| BASE64_STANDARD.encode(text);
    if let Some(host) = registry {
        let username =
            node.config.cluster.registries.get(&host).and_then(|it| it.username.as_ref());
        let (username, password) =
            username.zip(node.config.passwords.get(&host)).context("that registry has no login")?;
        let logins = json!({ "auths": { host: { "auth": encoded(&format!("{username}:{}", password.0)) } } });
        secret["type"] = "kubernetes.io/dockerconfigjson".into();
        secret["data"] = json!({ ".dockerconfigjson": encoded(&logins.to_string()) });
        return Ok(secret["data"] != present["data"]);
    }

    let secrets = node.config.role.secrets().context("only a control plane signs")?;
    let (authority, name) =
        authority.zip(subject).context("it needs an `authority` and a `subject`")?;
    let (authority, lifetime) = (secrets.keys.authority(&authority)?, node.certificate_lifetime());
    let inputs =
        hex::encode(&sha256(format!("{inputs} {lifetime} {}", authority.certificate.pem()))[..8]);
    let pem =
        present["data"][&files.certificate].as_str().and_then(|it| BASE64_STANDARD.decode(it).ok());
    let (end, now) =
        (pem.and_then(|pem| Facts::of_pem(&pem).ok()).map(|it| it.end), OffsetDateTime::now_utc());
    if present["metadata"]["annotations"][INPUTS] == inputs
        && end > Some(now + lifetime * 2i32 / 3i32)
    {
        return Ok(false);
    }
    let subject = Subject { client: true, ..Subject::server(name, names) };
    let issued =
        authority.issue(&subject, Key::generate()?, secrets.created.validity(now, lifetime))?;
    secret["metadata"]["annotations"][INPUTS] = inputs.into();
    secret["data"] = json!({
        files.ca: encoded(authority.certificate.pem()),
        files.certificate: encoded(issued.certificate.pem()),
        files.key: encoded(issued.key.pem()),
    });
    Ok(true)
}
