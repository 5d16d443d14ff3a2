//! `kimg cluster backup`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kimg_firstboot::config::RoleName;
use kimg_firstboot::remote::{Payload, Request};

use super::agents::Agents;
use super::{printable, survey};
use crate::atomic;
use crate::problem::Problem;

/// Has a healthy control plane take one, and says where it is.
pub fn take(agents: &Agents, copy: Option<&Path>) -> Result<String> {
    let listed = survey::of_listed(agents);
    let able = listed.iter().filter(|it| it.role == RoleName::ControlPlane && it.status.is_ok());
    let member = able.min_by_key(|it| it.trouble().is_some()).with_context(|| {
        Problem::new("no control plane answers").hint("see `kimg cluster status`")
    })?;
    let (request, mut path) = (Request::Backup { send: copy.is_some() }, PathBuf::new());
    let mut ask = |mut sink: &mut dyn std::io::Write| {
        path = agents.exchange(&member.host, &request, Payload::default(), &mut sink)?;
        Ok(())
    };
    let outcome = match copy {
        Some(copy) => atomic::write_with(copy, |mut file| ask(&mut file)),
        None => ask(&mut std::io::sink()),
    };
    outcome.with_context(|| format!("{member} cannot take a backup"))?;
    Ok(format!("{member}:{}", printable(&path.to_string_lossy())))
}
