//! `kimg cluster remove` and `reset`.

use anyhow::{Context, Result, bail, ensure};
use kimg_firstboot::config::{Host, RoleName, Span};
use kimg_firstboot::progress::printable;
use kimg_firstboot::remote::Request;
use serde_json::Value;

use super::session::{PATIENCE, Session};
use super::survey::{self, Member};
use super::{drain, quorum};
use crate::problem::Problem;
use crate::progress;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Its name, or its address
    node: Host,
    /// Give up if its pods have not left after this long
    #[arg(long, value_name = "TIME", default_value = "10m")]
    drain_timeout: Span,
}

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct ResetArgs {
    #[command(flatten)]
    removal: Args,
    /// Go ahead although claims have their volumes on it
    #[arg(long)]
    lose_claims: bool,
}

pub fn remove(session: &Session, args: &Args) -> Result<()> {
    let member = survey::find(session.agents, &args.node)?;
    check(session, &member)?;
    let plan = match member.status {
        Ok(_) => format!("drain {member}, stop it, and take it out of the cluster"),
        Err(_) => format!(
            "take {member} out of the cluster. It does not answer: be sure that it is off, since its pods will start elsewhere"
        ),
    };
    if session.consent.to(&plan)? { take_out(session, &member, args) } else { Ok(()) }
}

pub fn reset(
    session: &Session,
    ResetArgs { removal: args, lose_claims }: &ResetArgs,
) -> Result<()> {
    let (agents, member) = (session.agents, survey::find(session.agents, &args.node)?);
    let absent = |why| {
        Problem::new(format!("{member} does not answer ({why})"))
            .hint("`kimg cluster remove` takes a dead node")
    };
    let last_boot = member.status.as_ref().map_err(absent)?.boot_id.clone();
    check(session, &member)?;
    let volumes = session.list("/api/v1/persistentvolumes?")?;
    let claims = Vec::from_iter(volumes.iter().filter_map(|it| claim_on(it, member.name()?)));
    if !claims.is_empty() && !lose_claims {
        let cause = format!("{member} holds the volumes of {}", printable(&claims.join(", ")));
        let hint = "move them, or add --lose-claims: they are erased unless they are on a disk under `volumes`";
        bail!(Problem::new(cause).hint(hint));
    }
    let plan = format!(
        "take {member} out of the cluster, erase its state but not the disks under `volumes`, and reboot it"
    );
    if !session.consent.to(&plan)? {
        return Ok(());
    }
    take_out(session, &member, args)?;
    agents.ask::<()>(&member.host, &Request::Reset)?;
    session.wait(&member.to_string(), PATIENCE, || {
        let is_down = !member.ask_status(agents).is_ok_and(|it| it.boot_id == last_boot);
        Ok(is_down.then_some(()).ok_or("it to reboot".into()))
    })?;
    progress::note(format_args!("{member} starts blank, as whatever its metadata now says"));
    Ok(())
}

/// The claim of a PersistentVolume that is tied to `node`.
fn claim_on(volume: &Value, node: &str) -> Option<String> {
    let each = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let terms = each(&volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]);
    let tests =
        terms.iter().flat_map(|it| [each(&it["matchExpressions"]), each(&it["matchFields"])]);
    let is_tied = tests.flatten().any(|test| each(&test["values"]) == [node]);
    let claim = is_tied.then_some(&volume["spec"]["claimRef"])?;
    Some(format!("{}/{}", claim["namespace"].as_str()?, claim["name"].as_str()?))
}

fn check(session: &Session, member: &Member) -> Result<()> {
    let listed = survey::of_listed(session.agents);
    let refusal = |why| {
        Problem::new(format!("without {member}, {why}"))
            .hint("replace or repair the others first; see `kimg cluster status`")
    };
    ensure!(
        member.role == RoleName::Worker || quorum::can_lose(&listed, &member.host),
        refusal("etcd would have no quorum")
    );
    let serves = |it: &Member| {
        it.role == RoleName::ControlPlane && it.host != member.host && it.trouble().is_none()
    };
    ensure!(listed.iter().any(serves), refusal("no healthy control plane would be left"));
    Ok(())
}

/// The Node goes last, so that a run which is interrupted can find it again by name.
fn take_out(session: &Session, member: &Member, args: &Args) -> Result<()> {
    let (agents, name) = (session.agents, member.to_string());
    let retire = |stop_etcd| agents.ask::<()>(&member.host, &Request::Retire { stop_etcd });
    if member.status.is_ok() && !member.is_retired() {
        if member.node.as_ref().is_some_and(|node| node.is_ready) {
            let drained = drain::drain(session, &name, args.drain_timeout.duration());
            drained.or_else(|error| drain::uncordon(session, &name).and(Err(error)))?;
        }
        retire(false)?;
        session.wait(&name, PATIENCE, || {
            let has_stopped = member.ask_status(agents).is_ok_and(|it| it.has_stopped);
            Ok(has_stopped.then_some(()).ok_or("it to stop".into()))
        })?;
    }
    if member.role != RoleName::Worker {
        session.wait(&name, PATIENCE, || {
            let listed = survey::of_listed(agents);
            let voter =
                listed.iter().find(|it| it.host != member.host && quorum::is_healthy_voter(it));
            let removed = voter.context("no quorum").and_then(|it| {
                agents.ask::<()>(&it.host, &Request::RemoveMember(member.host.clone()))
            });
            Ok(removed.map_err(|error| format!("etcd to let it go ({error:#})")))
        })?;
        member.status.iter().try_for_each(|_| retire(true))?;
    }
    if let Some(node) = &member.node {
        session.object("DELETE", &drain::path_of(&node.name), Value::Null)?;
    }
    progress::note(format_args!("{name} is out of the cluster"));
    Ok(())
}
