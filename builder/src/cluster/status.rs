//! `kimg cluster status`: what each node's agent says, whether or not the API is up.

use std::collections::BTreeMap;

use anyhow::Result;
use kimg_firstboot::config::{Host, Settings};
use kimg_firstboot::remote::{KnownNode, Request, Status};
use kimg_firstboot::standing::Standing;
use serde::Serialize;

use super::agents::Agents;

#[derive(Debug, Serialize)]
pub struct Row {
    pub host: Host,
    pub name: Option<String>,
    role: &'static str,
    etcd: Option<&'static str>,
    /// The id of the founding that it is pinned to.
    founding: Option<String>,
    pub trouble: Option<String>,
    refusals: Vec<String>,
}

/// The control planes and etcd nodes, then the workers that they know of and those in `more`.
pub fn survey(agents: &Agents, more: &[Host]) -> Vec<Row> {
    let Settings { control_plane, etcd, .. } = &agents.cluster;
    let listed = agents.ask_each::<Status>(&[&control_plane[..], etcd].concat(), &Request::Status);
    let mut heard: Vec<_> = listed.iter().flat_map(|(_, status)| status).collect();
    // The healthy have the latest news, so theirs goes in last.
    heard.sort_by_key(|status| status.trouble.is_none());
    let known = heard.iter().flat_map(|status| &status.nodes);
    let known: BTreeMap<_, _> = known.map(|node| (node.name.as_str(), node)).collect();

    let workers = known.values().filter(|node| !node.is_control_plane);
    let mut hosts = Vec::new();
    for host in workers.filter_map(|node| node.address.map(Host::Address)).chain(more.to_vec()) {
        if !hosts.contains(&host) && !agents.is_listed(&host) {
            hosts.push(host);
        }
    }
    let workers = agents.ask_each(&hosts, &Request::Status);
    let answers = listed.iter().chain(&workers);
    let mut rows: Vec<_> = answers.map(|answer| row(&agents.cluster, answer, &known)).collect();

    let first = rows.iter().find_map(|row| row.founding.clone());
    for row in rows.iter_mut().filter(|row| row.founding.is_some() && row.founding != first) {
        row.trouble = Some("it belongs to another founding than the first listed".into());
    }
    rows
}

fn row(
    cluster: &Settings,
    (host, status): &(Host, Result<Status>),
    known: &BTreeMap<&str, &KnownNode>,
) -> Row {
    let is_etcd_node = cluster.etcd.contains(host);
    let role = match cluster.control_plane.contains(host) {
        true => "control-plane",
        false if is_etcd_node => "etcd",
        false => "worker",
    };
    let at_host =
        || known.values().find(|node| node.address.map(Host::Address).as_ref() == Some(host));
    let (name, standing, trouble) = match status {
        Ok(Status { name, standing, trouble, .. }) => {
            let is_ready = known.get(name.as_str()).is_some_and(|node| node.is_ready);
            let unready = (!is_ready && !is_etcd_node).then(|| "its Node is not Ready".into());
            (Some(name.to_string()), standing.as_ref(), trouble.clone().or(unready))
        }
        Err(error) => {
            (at_host().map(|node| node.name.clone()), None, Some(format!("absent: {error:#}")))
        }
    };
    let founding = standing.and_then(Standing::roll).map(|roll| roll.id());
    let refusals = status.iter().flat_map(|status| status.refusals.clone()).collect();
    Row {
        host: host.clone(),
        name,
        role,
        etcd: standing.filter(|_| cluster.etcd_seats().contains(host)).map(Standing::word),
        founding,
        trouble,
        refusals,
    }
}

pub fn table(rows: &[Row]) -> String {
    let cells = |row: &Row| {
        let (name, state) = (row.name.as_deref().unwrap_or("-"), row.trouble.as_deref());
        let host = row.host.to_string();
        [&host, name, row.role, row.etcd.unwrap_or("-"), state.unwrap_or("healthy")].map(printable)
    };
    let heading = ["HOST", "NAME", "ROLE", "ETCD", "STATE"].map(String::from);
    let lines: Vec<_> = [heading].into_iter().chain(rows.iter().map(cells)).collect();
    let width = |at: usize| lines.iter().map(|line| line[at].len()).max().unwrap_or_default();
    let [a, b, c, d] = [0, 1, 2, 3].map(width);
    let padded = |[host, name, role, etcd, state]: &[String; 5]| {
        format!("{host:a$}  {name:b$}  {role:c$}  {etcd:d$}  {state}\n")
    };
    let notes = rows.iter().flat_map(|row| {
        row.refusals.iter().map(|refusal| format!("note: {}: {}\n", row.host, printable(refusal)))
    });
    lines.iter().map(padded).chain(notes).collect()
}

/// A node's words must not drive the operator's terminal.
pub fn printable(line: &str) -> String {
    line.replace(char::is_control, " ")
}
