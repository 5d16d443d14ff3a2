//! `kimg cluster defragment`. Agents do the same by themselves, once half of a store is free space.

use anyhow::Result;
use indicatif::DecimalBytes;
use kimg_firstboot::remote::{Request, Status};

use super::session::{PATIENCE, Session};
use super::{roll, survey};
use crate::progress;

pub fn run(session: &Session) -> Result<()> {
    let (agents, mut members) = (session.agents, survey::of_listed(session.agents));
    members.retain(|it| agents.cluster().etcd_seats().contains(&it.host));
    if !session
        .consent
        .to(&format!("pause and defragment etcd, in turn: {}", survey::names(&members)))?
    {
        return Ok(());
    }
    let size = |status: &Status| DecimalBytes(status.etcd.as_ref().map_or(0, |etcd| etcd.bytes));
    let is_any_well = members.iter().any(|it| it.trouble().is_none());
    for member in members.iter().filter(|it| it.status.is_ok()) {
        // Where all are full, none would ever be spared.
        if is_any_well && member.trouble().is_none() {
            roll::await_spare(session, member, PATIENCE)?;
        }
        let before = size(&member.ask_status(agents)?);
        agents.ask::<()>(&member.host, &Request::Defragment)?;
        progress::note(format_args!(
            "{member}: from {before} to {}",
            size(&member.ask_status(agents)?)
        ));
    }
    roll::check_end(&members, |it| it.status.clone().err())
}
