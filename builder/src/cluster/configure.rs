//! Gives nodes another edition of their config. Each tries it, and keeps it only when told to.

use anyhow::{Context, Result, bail};
use kimg_firstboot::config::{Edition, PUBLISHED_EDITION, RoleName, Span};
use kimg_firstboot::progress::printable;
use kimg_firstboot::remote::{Current, Request, Verdict};
use serde_json::json;

use super::quorum;
use super::roll::{self, Batch};
use super::session::{PATIENCE, Session};
use super::survey::{self, Member};
use crate::problem::Problem;
use crate::{parallel, progress};

#[derive(Clone, Copy, Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    batch: Batch,
    /// A node that is not healthy this long after a change goes back by itself
    #[arg(long, value_name = "TIME", default_value = "3m")]
    revert_after: Span,
}

/// The part of `edition` that a node is to have, unless it has that or does not answer.
pub fn lacking(member: &Member, edition: &Edition) -> Option<Edition> {
    let status = member.status.as_ref().ok().filter(|it| !it.is_retired)?;
    let own = edition.for_role(member.role, |pool| pool == status.pool);
    let [settings, keys] = own.digests();
    let has_it = |[has_settings, has_keys]: &[String; 2]| {
        *has_settings == settings && (edition.keys.is_none() || *has_keys == keys)
    };
    (!status.digests.as_ref().is_some_and(has_it)).then_some(own)
}

impl Args {
    /// Through each node of these roles that answers, in their order.
    pub fn roll(&self, session: &Session, roles: &[RoleName], edition: &Edition) -> Result<()> {
        for &role in roles {
            let mut visited = Vec::new();
            loop {
                let all = survey::of_all(session.agents, &[]);
                let is_due = |it: &&Member| {
                    it.role == role && !visited.contains(&it.host) && lacking(it, edition).is_some()
                };
                let mut due: Vec<_> = all.iter().filter(is_due).cloned().collect();
                // One that is unwell may be what the change is for, and costs the cluster nothing.
                due.sort_by_key(|it| it.trouble().is_none());
                let batch =
                    if visited.is_empty() { Batch::ONE_BY_ONE } else { self.batch }.of(&due, &all);
                if batch.is_empty() {
                    break;
                }
                parallel::map(batch, batch.len(), |member| self.try_on(session, member, edition))?;
                visited.extend(batch.iter().map(|it| it.host.clone()));
            }
        }
        Ok(())
    }

    fn try_on(&self, session: &Session, member: &Member, edition: &Edition) -> Result<()> {
        let (agents, name) = (session.agents, member.to_string());
        let Some(own) = lacking(member, edition) else { return Ok(()) };
        let etcd_flags = |it: &Edition| {
            let flags =
                it.settings.flags.iter().filter(|(component, _)| component.program() == "etcd");
            flags.map(|(_, flags)| flags.clone()).collect::<Vec<_>>()
        };
        let present = || agents.ask::<Current>(&member.host, &Request::Edition);
        if quorum::has_healthy_etcd(member) && etcd_flags(&own) != etcd_flags(&present()?.edition) {
            roll::await_spare(session, member, PATIENCE)?;
        }
        let keep = Request::KeepEdition(own.digest());
        let request = Request::Configure { edition: own.into(), trial: Some(self.revert_after) };
        agents.ask::<()>(&member.host, &request).context(name.clone())?;
        let limit = self.revert_after.duration() + PATIENCE;
        let reverted = session.wait(&name, limit, || {
            Ok(match agents.ask(&member.host, &keep) {
                Ok(Verdict::Kept) => Ok(None),
                Ok(Verdict::Reverted(why)) => Ok(Some(printable(&why))),
                Ok(Verdict::Pending(why)) => Err(format!("it to be healthy ({why})")),
                Err(_) => Err("it to answer".into()),
            })
        })?;
        let Some(why) = reverted else {
            progress::note(format_args!("{name}: has the change, and is healthy"));
            return Ok(());
        };
        session.wait(&format!("{name}, which went back ({why})"), limit, || {
            let trouble = member.ask_status(agents).map_or(Some("absent".into()), |it| it.trouble);
            Ok(trouble.filter(|_| member.trouble().is_none()).map_or(Ok(()), Err))
        })?;
        let hint = format!(
            "`kimg cluster logs CLUSTER.toml {name}` has more. Correct the file, and run this again"
        );
        bail!(Problem::new(format!("{name} went back to its last settings: {why}")).hint(hint))
    }
}

/// With no trial, for a node that cannot be healthy yet.
pub fn impose(session: &Session, member: &Member, edition: &Edition) -> Result<()> {
    let Some(own) = lacking(member, edition) else { return Ok(()) };
    session
        .agents
        .ask::<()>(&member.host, &Request::Configure { edition: own.into(), trial: None })?;
    session.wait(&member.to_string(), PATIENCE, || {
        let now = Member {
            status: member.ask_status(session.agents).map_err(|it| it.to_string()),
            ..member.clone()
        };
        let has_it = now.status.is_ok() && lacking(&now, edition).is_none();
        Ok(has_it.then_some(()).ok_or("it to take the keys".into()))
    })
}

/// For workers that join later, or are off now.
pub fn publish(session: &Session, edition: &Edition) -> Result<()> {
    let listed = survey::of_listed(session.agents);
    let trusted = listed.iter().flat_map(|it| &it.status).map(|it| &*it.pool);
    let trusted: Vec<_> =
        trusted.chain([RoleName::ControlPlane, RoleName::Etcd].map(RoleName::as_str)).collect();
    let edition = Edition {
        join_token: None,
        ..edition.for_role(RoleName::Worker, |pool| !trusted.contains(&pool) || pool == "worker")
    };
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": { "name": PUBLISHED_EDITION },
        "stringData": { "edition": serde_json::to_string(&edition)? },
    });
    let path = format!(
        "/api/v1/namespaces/kube-system/secrets/{PUBLISHED_EDITION}?fieldManager=kimg&force=true"
    );
    session.object("PATCH", &path, secret).map(drop)
}

/// Fails, naming them, if nodes of these roles lack `edition`.
pub fn check_end(session: &Session, roles: &[RoleName], edition: &Edition) -> Result<()> {
    let members = survey::of_all(session.agents, &[]);
    let voters = quorum::voters(&members);
    roll::check_end(&members, |it| match &it.status {
        _ if !roles.contains(&it.role) => None,
        Ok(_) => lacking(it, edition).map(|_| "it lacks the change".into()),
        // A seat with no Node and no member is one that has yet to be filled.
        Err(_) => it.trouble().filter(|_| it.node.is_some() || voters.contains(&it.host)),
    })
}
