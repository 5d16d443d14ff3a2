//! `kimg cluster backup`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kimg_firstboot::archive;
use kimg_firstboot::config::Host;
use kimg_firstboot::progress::printable;
use kimg_firstboot::remote::{Payload, Request};

use super::agents::Agents;
use super::survey;
use crate::problem::Problem;
use crate::{atomic, progress};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Also write it here
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Take none, and list those that control planes have
    #[arg(long, conflicts_with = "output")]
    list: bool,
    /// Take none, and write this one from the list
    #[arg(long, value_name = "NAME", requires = "output")]
    fetch: Option<String>,
}

pub fn run(agents: &Agents, args: &Args) -> Result<String> {
    match (&args.fetch, args.output.as_deref()) {
        (Some(name), Some(file)) => fetch(agents, name, file).map(|()| String::new()),
        _ if args.list => Ok(kept(agents).keys().map(|name| printable(name) + "\n").collect()),
        (_, copy) => Ok(take(agents, copy)? + "\n"),
    }
}

fn kept(agents: &Agents) -> BTreeMap<String, Host> {
    let answers =
        agents.ask_each::<Vec<String>>(&agents.cluster().control_plane, &Request::Backups);
    let each = |(host, names): (Host, Result<Vec<_>>)| {
        names.into_iter().flatten().map(move |it| (it, host.clone()))
    };
    answers.into_iter().flat_map(each).collect()
}

fn fetch(agents: &Agents, name: &str, file: &Path) -> Result<()> {
    let absent =
        Problem::new(format!("no control plane that answers has {name}")).hint("see --list");
    let (host, request) =
        (kept(agents).remove(name).context(absent)?, Request::SendBackup(name.into()));
    atomic::renew(file, archive::START, |mut file| {
        agents.exchange(&host, &request, Payload::default(), &mut file)
    })
}

/// Has a healthy control plane take one, and says where it is.
pub fn take(agents: &Agents, copy: Option<&Path>) -> Result<String> {
    let member = survey::control_plane(agents)?;
    let (request, mut path) = (Request::Backup { send: copy.is_some() }, PathBuf::new());
    let mut ask = |mut sink: &mut dyn std::io::Write| {
        path = agents.exchange(&member.host, &request, Payload::default(), &mut sink)?;
        Ok(())
    };
    let outcome = match copy {
        Some(copy) => atomic::renew(copy, archive::START, |mut file| ask(&mut file)),
        None => ask(&mut std::io::sink()),
    };
    outcome.with_context(|| format!("{member} cannot take a backup"))?;
    if let Some(trouble) = member.ask_status(agents).ok().and_then(|it| it.backup_trouble) {
        progress::note(format_args!("warning: {}", printable(&trouble)));
    }
    Ok(format!("{member}:{}", printable(&path.to_string_lossy())))
}
