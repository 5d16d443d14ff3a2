//! The cluster's nodes, as their agents describe them, whether or not the API is up.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result};
use kimg_firstboot::config::{Host, RoleName};
use kimg_firstboot::progress::printable;
use kimg_firstboot::remote::{KnownNode, Request, Status};

use super::agents::Agents;
use crate::problem::{Problem, suggestion};

#[derive(Clone, Debug)]
pub struct Member {
    pub host: Host,
    pub role: RoleName,
    /// As control planes last saw it in the API.
    pub node: Option<KnownNode>,
    /// Or why it gave none.
    pub status: Result<Status, String>,
}

impl Member {
    pub fn name(&self) -> Option<&str> {
        self.status
            .as_ref()
            .map(|it| it.name.as_str())
            .ok()
            .or(self.node.as_ref().map(|it| &*it.name))
    }

    pub fn is_called(&self, word: &str) -> bool {
        self.name() == Some(word) || self.host.to_string() == word
    }

    pub fn trouble(&self) -> Option<String> {
        let is_ready =
            self.role == RoleName::Etcd || self.node.as_ref().is_some_and(|it| it.is_ready);
        match &self.status {
            Ok(status) => {
                status.trouble.clone().or((!is_ready).then(|| "its Node is not Ready".into()))
            }
            Err(why) => Some(format!("absent: {why}")),
        }
    }

    pub fn is_retired(&self) -> bool {
        self.status.as_ref().is_ok_and(|it| it.is_retired)
    }

    pub fn ask_status(&self, agents: &Agents) -> Result<Status> {
        agents.ask(&self.host, &Request::Status)
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(&printable(name)),
            None => self.host.fmt(f),
        }
    }
}

/// The etcd nodes and the control planes, in that order.
pub fn of_listed(agents: &Agents) -> Vec<Member> {
    let answers = agents.ask_each::<Status>(&agents.listed(), &Request::Status);
    let known = known_to(answers.iter().flat_map(|(_, status)| status));
    answers.into_iter().map(|answer| member(agents, answer, &known)).collect()
}

/// Those, then the workers that they know of and the hosts in `more`.
pub fn of_all(agents: &Agents, more: &[Host]) -> Vec<Member> {
    let mut members = of_listed(agents);
    let known = known_to(members.iter().flat_map(|member| &member.status));
    let workers = known.values().filter(|node| !node.is_control_plane);
    let (mut hosts, listed) = (Vec::new(), agents.listed());
    for host in workers.filter_map(|node| node.address.map(Host::Address)).chain(more.to_vec()) {
        if !hosts.contains(&host) && !listed.contains(&host) {
            hosts.push(host);
        }
    }
    let answers = agents.ask_each(&hosts, &Request::Status);
    members.extend(answers.into_iter().map(|answer| member(agents, answer, &known)));
    members
}

/// By name or address. At an address, it need not be part of the cluster.
pub fn find(agents: &Agents, node: &Host) -> Result<Member> {
    let more = Vec::from_iter(matches!(node, Host::Address(_)).then(|| node.clone()));
    pick(&of_all(agents, &more), &node.to_string()).cloned()
}

/// A healthy one, if there is any.
pub fn control_plane(agents: &Agents) -> Result<Member> {
    let able = of_listed(agents).into_iter();
    let able = able.filter(|it| it.role == RoleName::ControlPlane && it.status.is_ok());
    able.min_by_key(|it| it.trouble().is_some()).with_context(silence)
}

pub fn silence() -> Problem {
    Problem::new("no control plane answers").hint("see `kimg cluster status`")
}

pub fn pick<'a>(members: &'a [Member], word: &str) -> Result<&'a Member> {
    members.iter().find(|member| member.is_called(word)).with_context(|| {
        let hint = suggestion(word, members.iter().filter_map(Member::name), "give its address");
        Problem::new(format!("the cluster has no node `{word}`")).hint(hint)
    })
}

pub fn names<'a>(members: impl IntoIterator<Item = &'a Member>) -> String {
    members.into_iter().map(Member::to_string).collect::<Vec<_>>().join(", ")
}

fn known_to<'a>(heard: impl Iterator<Item = &'a Status>) -> BTreeMap<String, KnownNode> {
    // The healthy have the latest news.
    let best = heard.filter(|it| !it.nodes.is_empty()).min_by_key(|it| it.trouble.is_some());
    best.into_iter()
        .flat_map(|it| &it.nodes)
        .map(|node| (node.name.clone(), node.clone()))
        .collect()
}

fn member(
    agents: &Agents,
    (host, status): (Host, Result<Status>),
    known: &BTreeMap<String, KnownNode>,
) -> Member {
    let node = match &status {
        Ok(status) => known.get(status.name.as_str()),
        Err(_) => {
            let name = host.to_string();
            known.values().find(|node| match &host {
                Host::Address(address) => node.address == Some(*address),
                Host::Name(_) => name == node.name || name.split('.').next() == Some(&node.name),
            })
        }
    };
    let status = status.map_err(|error| format!("{error:#}"));
    Member { role: agents.role_of(&host), host, node: node.cloned(), status }
}
