//! Whether the cluster can do without a node, for a while or for good.

use kimg_firstboot::config::{Host, RoleName};

use super::session::Poll;
use super::survey::{Member, names};

/// As the healthy members list them.
pub fn voters(listed: &[Member]) -> Vec<Host> {
    let reports = listed.iter().filter_map(|it| it.status.as_ref().ok()?.etcd.as_ref());
    let best = reports.max_by_key(|etcd| (etcd.is_healthy, etcd.voters.len()));
    best.map(|etcd| etcd.voters.clone()).unwrap_or_default()
}

pub fn has_healthy_etcd(member: &Member) -> bool {
    let etcd = member.status.as_ref().ok().and_then(|it| it.etcd.as_ref());
    etcd.is_some_and(|etcd| etcd.is_healthy && etcd.voters.contains(&member.host))
}

pub fn is_healthy_voter(member: &Member) -> bool {
    has_healthy_etcd(member) && member.status.as_ref().is_ok_and(|it| it.trouble.is_none())
}

/// When no control plane is well, a change may be the cure, and must not wait for the API.
pub fn is_any_serving(members: &[Member]) -> bool {
    let mut control_planes = members.iter().filter(|it| it.role == RoleName::ControlPlane);
    control_planes.any(|it| it.status.as_ref().is_ok_and(|it| it.trouble.is_none()))
}

/// A node that has no other of its kind is spared too, since waiting would not help.
pub fn can_spare(listed: &[Member], host: &Host) -> Poll<()> {
    let (voters, others) = (voters(listed), || listed.iter().filter(|it| it.host != *host));
    let unwell = || {
        format!(
            "{} to be healthy, so that it can be spared",
            names(others().filter(|it| it.trouble().is_some()))
        )
    };
    let counts = if is_any_serving(listed) { is_healthy_voter } else { has_healthy_etcd };
    let healthy = others().filter(|it| counts(it)).count();
    if voters.is_empty() || voters.len() > 1 && voters.contains(host) && healthy <= voters.len() / 2
    {
        return Err(unwell());
    }
    let is_control_plane = |it: &&Member| it.role == RoleName::ControlPlane;
    let serves_api =
        is_any_serving(listed) && listed.iter().filter(is_control_plane).any(|it| it.host == *host);
    let has_joined = |it: &&Member| it.node.is_some() && !it.is_retired();
    let mut peers = others().filter(is_control_plane).filter(has_joined).peekable();
    if serves_api && peers.peek().is_some() && peers.all(|it| it.trouble().is_some()) {
        return Err(unwell());
    }
    Ok(())
}

/// Those that stay must be a majority of those that will be left.
pub fn can_lose(listed: &[Member], host: &Host) -> bool {
    let voters = voters(listed);
    let healthy = listed.iter().filter(|it| it.host != *host && is_healthy_voter(it)).count();
    healthy > voters.iter().filter(|it| *it != host).count() / 2
}
