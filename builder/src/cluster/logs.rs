//! `kimg cluster logs`.

use anyhow::{Context, Result};
use kimg_firstboot::config::{Host, RoleName};
use kimg_firstboot::progress::printable;
use kimg_firstboot::remote::Request;

use super::agents::Agents;
use super::survey;

pub fn fetch(agents: &Agents, mut node: Host, request: &Request) -> Result<String> {
    if matches!(node, Host::Name(_)) && agents.role_of(&node) == RoleName::Worker {
        node = survey::find(agents, &node).map_or(node, |member| member.host);
    }
    let text: String = agents.ask(&node, request).with_context(|| node.to_string())?;
    Ok(text.lines().map(|line| printable(line) + "\n").collect())
}
