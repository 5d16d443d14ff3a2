//! `kimg cluster rotate`. Every API server accepts a new key before any uses it.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::{
    Edition, EncryptionKey, FormerToken, JoinToken, Keys, RoleName, Secrets, Span,
};
use kimg_firstboot::pki::Key;
use kimg_firstboot::remote::Request;
use time::OffsetDateTime;

use super::access::Cluster;
use super::session::Session;
use super::{configure, secrets, survey};
use crate::problem::Problem;
use crate::progress;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    what: Secret,
    /// How long the last join token still lets workers join
    #[arg(long, value_name = "TIME", default_value = "1d")]
    overlap: Span,
    /// Make no new one, and stop accepting the earlier ones now
    #[arg(long)]
    retire: bool,
    /// Write the new secrets here [default: over the secrets file]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    configure: configure::Args,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Secret {
    JoinToken,
    ServiceAccountKey,
    EncryptionKey,
}

/// The generations that the keys go through, from the one that they are in.
fn stages(keys: &Keys, args: &Args, now: OffsetDateTime) -> Result<Vec<Keys>> {
    let in_two_steps = |introduced: Keys, promote: fn(&mut Keys)| {
        vec![introduced.clone(), introduced.changed(promote)]
    };
    Ok(match (args.what, args.retire) {
        (Secret::JoinToken, false) => vec![keys.changed(|keys| {
            let token = std::mem::replace(&mut keys.join_token, JoinToken::generate());
            let until = now + args.overlap.duration();
            keys.former_tokens.push(FormerToken { token, until, is_retired: false });
        })],
        (Secret::JoinToken, true) => {
            vec![keys.changed(|keys| {
                keys.former_tokens.iter_mut().for_each(|it| it.until = it.until.min(now))
            })]
        }
        (Secret::ServiceAccountKey, false) => {
            let key = Key::generate()?;
            in_two_steps(keys.changed(|it| it.service_account.push(key)), |it| {
                it.service_account.rotate_right(1)
            })
        }
        (Secret::ServiceAccountKey, true) => {
            vec![keys.changed(|it| it.service_account.truncate(1))]
        }
        (Secret::EncryptionKey, false) => {
            in_two_steps(keys.changed(|it| it.encryption.push(EncryptionKey::generate())), |it| {
                it.encryption.rotate_right(1)
            })
        }
        (Secret::EncryptionKey, true) => {
            let cause = "earlier encryption keys stay, so that every backup can be read";
            return Err(Problem::new(cause)
                .hint("leave out --retire: a rotation encrypts all anew")
                .into());
        }
    })
}

pub fn run(session: &Session, cluster: &Cluster, secrets: &Secrets, args: &Args) -> Result<()> {
    let agents = session.agents;
    let output = args.output.clone().or(secrets::file_in_use(cluster)).with_context(|| {
        Problem::new("the secrets do not come from a file that kimg could update")
            .hint("give -o FILE")
    })?;
    ensure!(agents.is_heard, survey::silence());
    let mut keys = agents.current.keys.clone().context("there are no keys")?;
    let stages = stages(&keys, args, OffsetDateTime::now_utc().truncate_to_second())?;
    let effect = if args.what == Secret::JoinToken {
        "restart no component"
    } else {
        "restart each API server in turn"
    };
    if !session.consent.to(&format!("change the keys, {effect}, and write {}", output.display()))? {
        return Ok(());
    }

    let bring_in = |keys: &Keys| -> Result<Edition> {
        secrets::replace(&output, &Secrets { keys: keys.clone(), ..secrets.clone() })?;
        agents.expect_tokens_of(keys)?;
        let edition = Edition { keys: Some(keys.clone()), ..agents.current.clone() };
        args.configure.roll(session, &[RoleName::ControlPlane], &edition)?;
        // One that is cut off, and not merely off, could not read what the others then write.
        configure::check_end(session, &[RoleName::ControlPlane], &edition).map(|()| edition)
    };
    // An interrupted run may have left some control planes a generation behind.
    let mut edition = bring_in(&keys)?;
    for next in stages {
        (edition, keys) = (bring_in(&next)?, next);
    }
    match args.what {
        Secret::EncryptionKey => {
            let host = survey::control_plane(agents)?.host;
            let count: usize = agents.ask(&host, &Request::RewriteSecrets)?;
            progress::note(format_args!("encrypted {count} Secrets anew"));
        }
        Secret::JoinToken => {
            progress::note(format_args!(
                "note: {}",
                match args.retire {
                    true => "the earlier tokens let no worker join now".into(),
                    false => format!("replace workers' stored user-data within {}", args.overlap),
                }
            ));
            args.configure.roll(session, &[RoleName::Worker], &edition)?;
            configure::check_end(session, &[RoleName::Worker], &edition)?;
            // Only now, since a worker that still had an earlier token could not be reached again.
            if args.retire {
                let retire = |it: &mut FormerToken| it.is_retired = true;
                bring_in(&keys.changed(|keys| keys.former_tokens.iter_mut().for_each(retire)))?;
            }
        }
        Secret::ServiceAccountKey if !args.retire => {
            progress::note(
                "note: the earlier keys still verify. Once pods have new tokens, in an hour, run this with --retire",
            );
        }
        _ => {}
    }
    progress::note(format_args!(
        "wrote {}: replace each other copy of the secrets",
        output.display()
    ));
    Ok(())
}
