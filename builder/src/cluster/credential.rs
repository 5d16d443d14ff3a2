//! What an operator shows to agents and to the API. A named one ends, and holds no CA's key.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::{Secrets, Settings, Span, Version};
use kimg_firstboot::kubeconfig::{ADMINS, Kubeconfig};
use kimg_firstboot::pki::{Certificate, Facts, Identity, Key, Subject};
use kimg_firstboot::remote;
use serde::{Deserialize, Serialize};
use time::{Duration, OffsetDateTime};

use super::secrets;
use crate::problem::Problem;
use crate::secrets::CREDENTIAL_MARKER;
use crate::toml_file;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credential {
    format: String,
    version: Version<1>,
    /// The fingerprint of the cluster's CA.
    cluster: String,
    pub agent_ca: Certificate,
    pub identity: Identity,
}

impl Credential {
    fn new(secrets: &Secrets, identity: Identity) -> Result<Self> {
        let (cluster, agent_ca) =
            (secrets.ca.certificate.fingerprint()?, secrets.agent_ca.certificate.clone());
        Ok(Self { format: CREDENTIAL_MARKER.into(), version: Version, cluster, agent_ca, identity })
    }

    pub fn of_key_holder(secrets: &Secrets) -> Result<Self> {
        Self::new(secrets, remote::key_holder(&secrets.agent_ca)?)
    }

    pub fn named(secrets: &Secrets, name: &str, lifetime: Span) -> Result<Self> {
        let validity =
            secrets.created.validity(OffsetDateTime::now_utc(), lifetime.duration().try_into()?);
        let subject = Subject::client(format!("operator:{name}"));
        Self::new(secrets, secrets.agent_ca.issue(&subject, Key::generate()?, validity)?)
    }

    pub fn read(path: &Path, cluster_file: &Path) -> Result<Self> {
        let refusal = |why| {
            Problem::new(format!("{} {why}", path.display()))
                .hint("make one with `kimg cluster credential`")
        };
        let read = serde_json::from_str::<Self>(&toml_file::read(path)?.text).ok();
        let credential = read.with_context(|| refusal("is not an operator's credential"))?;
        ensure!(
            credential.cluster == secrets::fingerprint(cluster_file)?,
            refusal("is another cluster's")
        );
        ensure!(credential.facts()?.end > OffsetDateTime::now_utc(), refusal("has expired"));
        Ok(credential)
    }

    pub fn facts(&self) -> Result<Facts> {
        Facts::of(&self.identity.certificate.der()?)
    }
}

pub fn kubeconfig(
    settings: &Settings,
    secrets: &Secrets,
    user: &str,
    lifetime: Duration,
) -> Result<String> {
    let validity = secrets.created.validity(OffsetDateTime::now_utc(), lifetime);
    let admin = Subject::client(user).in_group(ADMINS);
    let identity = secrets.ca.issue(&admin, Key::generate()?, validity)?;
    let (cluster, server) = (settings.name.as_str(), format!("https://{}", settings.endpoint()));
    Ok(Kubeconfig { cluster, server, ca: &secrets.ca.certificate }.embedding(user, &identity))
}
