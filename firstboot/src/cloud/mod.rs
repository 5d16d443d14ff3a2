//! What a node asks of its cloud's API, as the instance that it is.

pub mod aws;
mod google;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kimg_firstboot::config::{SecretName, Secrets, redact};

use crate::api::{Api, Objects};
use crate::kube::nodes::{self, NodeObject};
use crate::metadata::{Metadata, Platform};

const TIMEOUT: Duration = Duration::from_secs(30);

pub fn fetch_secrets(metadata: &Metadata, name: &SecretName) -> Result<Secrets> {
    let text = match name {
        SecretName::Aws { region, arn } => aws::secret(metadata, region, arn)?,
        SecretName::Google(name) => google::secret(metadata, name)?,
    };
    Secrets::from_file(&text).map_err(|error| anyhow!(redact(&format!("{error:#}"))))
}

pub fn has_api(metadata: &Metadata) -> bool {
    matches!(metadata.platform, Platform::Ec2 | Platform::Gce)
}

/// Silence alone is no proof: the pods of a worker that is only cut off would then run twice.
pub fn remove_gone_nodes(
    api: &Api,
    metadata: &Metadata,
    known: &Objects<NodeObject>,
) -> Result<()> {
    for (name, node) in known.iter().filter(|(_, it)| !it.is_live() && !it.is_control_plane()) {
        let is_gone = match node.provider_id().unwrap_or_default().split('/').collect::<Vec<_>>()[..]
        {
            ["aws:", "", "", zone, id] => aws::is_gone(metadata, zone, id),
            ["gce:", "", project, zone, name] => google::is_gone(metadata, project, zone, name),
            _ => Ok(false),
        };
        if is_gone.with_context(|| format!("whether {name}'s machine is gone"))? {
            api.delete(&format!("{}/{name}", nodes::PATH))?;
            eprintln!("removed the Node {name}, whose machine is gone");
        }
    }
    Ok(())
}

/// A kubelet chooses its own provider id, which must not steer a request.
fn is_plain(words: &[&str]) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-';
    words.iter().all(|word| !word.is_empty() && word.chars().all(is_plain))
}
