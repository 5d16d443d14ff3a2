//! The agent's answers to the operator and to other nodes.

use std::net::TcpListener;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::{Component, Edition, Keys, Store};
use kimg_firstboot::remote::{Call, Current, KEY_HOLDER, Payload, Request, Server};
use serde_json::{Value, to_value};

use super::Agent;
use crate::etcd::gateway::Gateway;
use crate::etcd::{succession, upkeep};
use crate::kube::containerd;
use crate::record::Record;
use crate::slots::{self, stage, watchdog};
use crate::{backup, boot, edition, kube, services, step, system};

/// Callers are strangers until their handshake ends, and each costs a thread.
const MAX_CALLERS: usize = 64;

/// What would cut off the answer, and so waits until that is sent.
#[derive(Default)]
enum Sequel {
    #[default]
    None,
    StartOver,
    Reboot,
}

impl Agent<'_> {
    pub fn serve(&self, server: &Server, listener: &TcpListener) {
        let tickets = Arc::new(());
        thread::scope(|scope| {
            let has_room = |_: &_| Arc::strong_count(&tickets) <= MAX_CALLERS;
            for caller in listener.incoming().flatten().filter(has_room) {
                let ticket = tickets.clone();
                scope.spawn(move || {
                    let mut sequel = Sequel::default();
                    // A caller learns of a failure from the connection's end.
                    let _ = server.answer(caller, |call| self.answer(call, &mut sequel));
                    let outcome = match sequel {
                        Sequel::None => Ok(()),
                        Sequel::StartOver => system::restart_agent().map(drop),
                        Sequel::Reboot => system::run("systemctl", &["reboot"]).map(drop),
                    };
                    outcome.unwrap_or_else(|error| eprintln!("{error:#}"));
                    drop(ticket);
                });
            }
        });
    }

    fn answer(&self, call: Call, sequel: &mut Sequel) -> Result<(Value, Payload)> {
        let Call { caller, request, mut payload } = call;
        request.deed().inspect(|deed| eprintln!("{caller:?} asks this node to {deed}"));
        let seat = || self.seat.as_ref().context("this node is a worker");
        let mut then = |next| {
            *sequel = next;
            Value::Null
        };
        let value = match request {
            Request::Peer(store) => to_value(seat()?.as_peer(store))?,
            Request::Status => to_value(self.status()?)?,
            Request::Logs { component, lines } => services::journal(component, lines)?.into(),
            Request::FailedBoot => watchdog::failed_boot()?.into(),
            Request::Edition => to_value(self.current(caller)?)?,
            Request::Lock { holder, seconds } => {
                self.lock.take(holder, seconds, Instant::now()).into()
            }
            Request::Api { method, path, body } => {
                if method != "GET" {
                    eprintln!("{caller:?} asks the API to {method:?} {path:?}");
                }
                to_value(kube::connect(self.node)?.relay(&method, &path, &body)?)?
            }
            Request::Permit(nonce) => {
                seat()?.grant_permit(nonce)?;
                self.retry_now.send(())?.into()
            }
            Request::Configure { edition, trial } => {
                edition::note(self.node.config, *edition, trial)?;
                then(Sequel::StartOver)
            }
            Request::KeepEdition(digest) => to_value(self.keep_edition(&digest)?)?,
            Request::RewriteSecrets => {
                kube::objects::rewrite_secrets(&kube::connect(self.node)?)?.into()
            }
            Request::Holdings => {
                let (salt, marks) = stage::holdings()?;
                return Ok((to_value(salt)?, marks.into_flattened().into()));
            }
            Request::Stage { update, pieces } => {
                stage::stage(&update, &pieces, &mut payload)?;
                containerd::note_spares_images(&update.baked)?.into()
            }
            Request::Reboot(attempt) => {
                if let Some(attempt) = attempt {
                    containerd::keep_outgoing_images(self.node.images)?;
                    slots::arm(attempt)?;
                }
                step::announce("reboot");
                then(Sequel::Reboot)
            }
            Request::Backup { send } => {
                let path = backup::take(seat()?)?;
                let payload = if send { Payload::of_file(&path)? } else { Payload::default() };
                return Ok((to_value(path)?, payload));
            }
            Request::Backups => to_value(backup::names())?,
            Request::SendBackup(name) => {
                return Ok((Value::Null, Payload::of_file(&backup::path_of(&name)?)?));
            }
            Request::Restore { generation } => {
                let has_snapshot = payload.limit() > 0;
                succession::prepare(seat()?, generation, has_snapshot.then_some(&mut payload))?;
                then(Sequel::StartOver)
            }
            Request::Defragment => upkeep::defragment(seat()?, |_| true)?.into(),
            Request::RemoveMember(host) => {
                ensure!(host != seat()?.host, "a member does not remove itself");
                let remove = |&store: &Store| Gateway::of_own(seat()?, store)?.remove_at(&host);
                self.node.config.stores().iter().try_for_each(remove)?.into()
            }
            Request::Retire { stop_etcd: false } => {
                Record::update(self.node, |record| record.is_retired = true)?;
                then(Sequel::StartOver)
            }
            Request::Retire { stop_etcd: true } => {
                services::kill(&[Component::Etcd, Component::EtcdEvents])?.into()
            }
            Request::Reset => {
                ensure!(Record::is_retired()?, "this node has not been removed from its cluster");
                boot::reset::request()?;
                then(Sequel::Reboot)
            }
        };
        Ok((value, Payload::default()))
    }

    /// Never an edition that is on trial.
    fn current(&self, caller: &str) -> Result<Current> {
        let kept = Record::load()?.filter(|_| edition::is_on_trial()).map(|record| record.config);
        let edition = kept.as_ref().unwrap_or(self.node.config).edition();
        let worker_authorities = edition.keys.as_ref().map(Keys::worker_authorities).transpose()?;
        let keys = edition.keys.clone().filter(|_| caller == KEY_HOLDER);
        let edition = Edition { keys, join_token: None, ..edition };
        Ok(Current { edition, worker_authorities })
    }
}
