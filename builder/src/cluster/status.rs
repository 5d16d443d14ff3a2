//! `kimg cluster status`.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::{Result, bail, ensure};
use kimg_firstboot::addon::State;
use kimg_firstboot::config::{DnsName, Host, RoleName};
use kimg_firstboot::progress::printable;
use kimg_firstboot::remote::{Etcd, Slots};
use kimg_firstboot::standing::Standing;
use serde::Serialize;
use time::OffsetDateTime;

use super::access::Remote;
use super::addons;
use super::agents::Agents;
use super::survey::{self, Member};
use crate::problem::Problem;

#[derive(Debug, Serialize)]
struct Row {
    cluster: DnsName,
    host: Host,
    name: Option<String>,
    role: RoleName,
    etcd: Option<&'static str>,
    /// The id of the founding that it is pinned to.
    founding: Option<String>,
    trouble: Option<String>,
    revision: Option<u32>,
    slots: Option<Slots>,
    store: Option<Etcd>,
    #[serde(with = "time::serde::rfc3339::option")]
    certificates_end: Option<OffsetDateTime>,
    #[serde(with = "time::serde::rfc3339::option")]
    last_backup: Option<OffsetDateTime>,
    refusals: Vec<String>,
    overridden: Vec<String>,
    addons: Option<addons::States>,
}

pub fn run(remote: &Remote, more: &[Host], as_json: bool) -> Result<()> {
    let fleet = remote.of_fleet()?;
    let clusters =
        fleet.as_ref().map_or(vec![remote], |all| all.iter().map(|(_, it)| it).collect());
    let (mut all, mut out) = (Vec::new(), std::io::stdout());
    for remote in clusters {
        let agents = remote.agents()?;
        let rows = rows(&agents, more);
        if !as_json {
            let heading = fleet.as_ref().map(|_| format!("cluster {}\n", agents.cluster().name));
            let (table, notes) =
                (table(&rows, OffsetDateTime::now_utc()), notes(&rows, agents.cluster().revision));
            write!(out, "{}{table}{notes}{}", heading.unwrap_or_default(), addon_lines(&rows))?;
        }
        all.extend(rows);
    }
    if as_json {
        writeln!(out, "{:#}", serde_json::json!(all))?;
    }
    let troubled = all.iter().filter(|row| row.trouble.is_some()).count();
    let problem = Problem::new(format!("not healthy: {troubled} of {} nodes", all.len()));
    ensure!(troubled == 0, problem.hint("`kimg cluster logs` shows a node's side of it"));
    let mut addons = all.iter().flat_map(|row| row.addons.iter().flatten());
    let failed = addons.find(|(_, state)| matches!(state, State::Failed(_)));
    failed.map_or(Ok(()), |(name, _)| bail!("the add-on {} has failed", printable(name)))
}

fn rows(agents: &Agents, more: &[Host]) -> Vec<Row> {
    let members = survey::of_all(agents, more).into_iter();
    let mut rows: Vec<_> = members.map(|it| row(&agents.cluster().name, it)).collect();
    let first = rows.iter().find_map(|row| row.founding.clone());
    for row in rows.iter_mut().filter(|row| row.founding.is_some() && row.founding != first) {
        let own = row.trouble.take().map(|own| format!(": {own}")).unwrap_or_default();
        row.trouble = Some(format!("it belongs to another founding than the first listed{own}"));
    }
    rows
}

fn addon_lines(rows: &[Row]) -> String {
    let states = rows.iter().flat_map(|row| row.addons.iter().flatten());
    let lines: BTreeSet<_> = states.filter_map(|(name, it)| addons::complaint(name, it)).collect();
    lines.into_iter().map(|line| line + "\n").collect()
}

fn row(cluster: &DnsName, member: Member) -> Row {
    let status = member.status.as_ref().ok();
    let (standing, store) =
        (status.and_then(|it| it.standing.as_ref()), status.and_then(|it| it.etcd.clone()));
    let unwell =
        store.as_ref().filter(|it| !it.is_healthy).map(|_| "its etcd is not healthy".into());
    let backup = status
        .and_then(|it| it.backup_trouble.as_ref())
        .map(|why| format!("the last backup failed: {why}"));
    Row {
        name: member.name().map(String::from),
        role: member.role,
        etcd: standing.filter(|_| store.is_some()).map(Standing::word),
        founding: standing.and_then(Standing::roll).map(|roll| roll.id()),
        trouble: member.trouble().or(unwell).or(backup),
        revision: status.map(|it| it.revision),
        slots: status.map(|it| it.slots.clone()),
        store,
        certificates_end: status.and_then(|it| it.certificates_end),
        last_backup: status.and_then(|it| it.last_backup),
        refusals: status.map(|it| it.refusals.clone()).unwrap_or_default(),
        overridden: status.map(|it| it.overridden.clone()).unwrap_or_default(),
        addons: status.and_then(|it| it.addons.clone()),
        cluster: cluster.clone(),
        host: member.host.clone(),
    }
}

fn roughly(span: time::Duration) -> String {
    let units = [(span.whole_days(), 'd'), (span.whole_hours(), 'h'), (span.whole_minutes(), 'm')];
    let (count, unit) =
        units.into_iter().find(|(count, _)| count.abs() > 1).unwrap_or((span.whole_seconds(), 's'));
    format!("{count}{unit}")
}

fn table(rows: &[Row], now: OffsetDateTime) -> String {
    let cells = |row: &Row| {
        let image = row.slots.as_ref().map(|slots| &slots.running);
        let version = |name: &str| image?.description.versions.get(name).cloned();
        let cells = [
            Some(row.host.to_string()),
            row.name.clone(),
            Some(row.role.as_str().into()),
            image.map(ToString::to_string),
            row.slots.as_ref().and_then(|slots| slots.slot).map(String::from),
            version("kubernetes"),
            row.etcd.map(|word| format!("{word} {}", version("etcd").unwrap_or_default())),
            row.certificates_end.map(|end| roughly(end - now)),
            row.last_backup.map(|taken| roughly(now - taken) + " ago"),
            row.trouble.clone().or(Some("healthy".into())),
        ];
        cells.map(|cell| printable(cell.as_deref().unwrap_or("-")))
    };
    let heading =
        ["HOST", "NAME", "ROLE", "IMAGE", "SLOT", "KUBERNETES", "ETCD", "CERTS", "BACKUP", "STATE"];
    let lines: Vec<_> =
        [heading.map(String::from)].into_iter().chain(rows.iter().map(cells)).collect();
    let width = |at: usize| lines.iter().map(|line| line[at].len()).max().unwrap_or_default();
    let widths: Vec<_> = (0..heading.len()).map(width).collect();
    let padded = |line: &[String; _]| {
        let cells = line.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    lines.iter().map(padded).collect()
}

fn notes(rows: &[Row], revision: u32) -> String {
    let of_row = |row: &Row| {
        let mut notes = row.refusals.clone();
        let behind = row.revision.filter(|own| *own < revision);
        notes.extend(
            behind.map(|own| format!("it has revision {own} of the settings, not {revision}")),
        );
        let failed = row.slots.iter().flat_map(|slots| &slots.failed);
        notes.extend(failed.map(|image| format!("the image {image} failed on it")));
        notes.extend(row.overridden.iter().map(|path| format!("a local {path} hides the image's")));
        notes
            .iter()
            .map(|note| format!("note: {}: {}\n", row.host, printable(note)))
            .collect::<String>()
    };
    rows.iter().map(of_row).collect()
}
