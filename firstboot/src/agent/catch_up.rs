//! A node's user-data, or its disk, may be older than the cluster's settings and keys.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use kimg_firstboot::config::{Edition, HasName, NodeConfig, PUBLISHED_EDITION};
use kimg_firstboot::remote::{Client, Current, Request};

use crate::api::Api;
use crate::edition;
use crate::etcd::seat::{call, in_parallel};

/// For a control plane or an etcd node. It goes on as it is if none answers.
pub fn with_control_planes(config: &NodeConfig) -> Result<()> {
    let Some((_, secrets)) = config.role.towards_etcd() else { return Ok(()) };
    let client = Client::of_peers(&secrets.agent_ca)?;
    let ask = |host: &_| call::<Current>(&client, host, &Request::Edition).ok();
    let answers = in_parallel(&config.cluster.control_plane, ask).into_iter().flatten();
    edition::catch_up(config, answers.map(|it| own_part(config, &it.edition)))
}

/// For a worker.
pub fn with_api(config: &NodeConfig, api: &Api) -> Result<()> {
    let path = format!("/api/v1/namespaces/kube-system/secrets/{PUBLISHED_EDITION}");
    // A worker that cannot read it is still of use as it is.
    let published = api.get(&path).ok().flatten().and_then(|secret| {
        let json = BASE64_STANDARD.decode(secret["data"]["edition"].as_str()?).ok()?;
        serde_json::from_slice::<Edition>(&json).ok()
    });
    edition::catch_up(config, published.map(|it| own_part(config, &it)))
}

fn own_part(config: &NodeConfig, edition: &Edition) -> Edition {
    edition.for_role(config.role.name(), |pool| pool == config.pool_name())
}
