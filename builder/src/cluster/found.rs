//! `kimg cluster found`: a permit for blank nodes whose own has ended.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use kimg_firstboot::config::{Host, Store};
use kimg_firstboot::remote::{Peer, Request};
use kimg_firstboot::standing::{Nonce, Stage, Standing};

use super::access::Consent;
use super::agents::Agents;
use crate::problem::Problem;

const PATIENCE: Duration = Duration::from_secs(300);
const SEE_STATUS: &str = "`kimg cluster status` says what each waits for";

pub fn run(agents: &Agents, consent: Consent) -> Result<()> {
    let blank: Vec<_> = standings(agents).map(nonce_if_blank).collect::<Result<_>>()?;
    if !consent.to("found a new, empty cluster. Nodes that trusted an earlier one will trust it")? {
        return Ok(());
    }
    for (host, nonce) in blank {
        agents.ask::<()>(&host, &Request::Permit(nonce))?;
    }
    let began = Instant::now();
    while !standings(agents).all(|(_, it)| matches!(it, Ok(Standing::Pinned(_, Stage::Voter)))) {
        let late = || Problem::new("the founders have not all become voters");
        ensure!(began.elapsed() < PATIENCE, late().hint(SEE_STATUS));
        std::thread::sleep(Duration::from_millis(250));
    }
    eprintln!("founded: etcd is up on every founder");
    Ok(())
}

fn standings(agents: &Agents) -> impl Iterator<Item = (Host, Result<Standing>)> {
    let standing = |peer: Option<Peer>| match peer {
        Some(peer) => Ok(peer.standing),
        None => bail!("it cannot account for its disk"),
    };
    let answers = agents.ask_each(agents.cluster().etcd_seats(), &Request::Peer(Store::Main));
    answers.into_iter().map(move |(host, peer)| (host, peer.and_then(standing)))
}

fn nonce_if_blank((host, standing): (Host, Result<Standing>)) -> Result<(Host, Nonce)> {
    let cause = match standing {
        Ok(Standing::Blank(candidate)) => return Ok((host, candidate.nonce)),
        Ok(Standing::Pinned(..)) => format!("{host} belongs to a cluster already"),
        Err(error) => format!("{host} may hold a cluster, for all that is known: {error:#}"),
    };
    bail!(
        Problem::new(cause)
            .hint(format!("every node that runs etcd must be up and blank; {SEE_STATUS}"))
    )
}
