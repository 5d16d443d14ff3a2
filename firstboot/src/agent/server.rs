//! The agent's answers to the operator and to other nodes.

use std::net::TcpListener;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use kimg_firstboot::config::Role;
use kimg_firstboot::remote::{KnownNode, Request, Server, Status};
use kimg_firstboot::standing::Store;
use serde_json::{Value, to_value};

use super::Agent;
use crate::kube::nodes::NodeObject;
use crate::step::Poll;
use crate::{cni, kube, services, step};

/// Callers are strangers until their handshake ends, and each costs a thread.
const MAX_CALLERS: usize = 64;

impl Agent<'_> {
    pub fn serve(&self, server: &Server, listener: &TcpListener) {
        let tickets = Arc::new(());
        thread::scope(|scope| {
            let has_room = |_: &_| Arc::strong_count(&tickets) <= MAX_CALLERS;
            for caller in listener.incoming().flatten().filter(has_room) {
                let ticket = tickets.clone();
                scope.spawn(move || {
                    // A caller learns of a failure from the connection's end.
                    let _ = server.answer(caller, |request| self.answer(request));
                    drop(ticket);
                });
            }
        });
    }

    fn answer(&self, request: Request) -> Result<Value> {
        let peer = |store| self.seat.as_ref().and_then(|seat| seat.as_peer(store));
        Ok(match request {
            Request::Peer(store) => to_value(peer(store))?,
            Request::Status => to_value(Status {
                name: self.node.name.clone(),
                standing: peer(Store::Main).map(|peer| peer.standing),
                trouble: self.trouble()?,
                refusals: self.node.metadata.refusals().map(|it| it.to_string()).collect(),
                nodes: self.known_nodes.lock().unwrap().iter().map(summary).collect(),
            })?,
            Request::Logs { component, lines } => services::journal(component, lines)?.into(),
            Request::Permit(nonce) => {
                self.seat.as_ref().context("a worker founds nothing")?.grant_permit(nonce)?;
                self.retry_now.send(())?;
                Value::Null
            }
        })
    }

    fn trouble(&self) -> Result<Option<String>> {
        if let Some(unfinished) = step::unfinished() {
            return Ok(Some(unfinished));
        }
        if let Some(component) = services::first_stopped(&self.node.config.services())? {
            return Ok(Some(format!("{component} is not running")));
        }
        if let Role::Etcd { .. } = self.node.config.role {
            return Ok(None);
        }
        if let Poll::Pending(awaited) = cni::is_up(self.node) {
            return Ok(Some(format!("waiting for {awaited}")));
        }
        Ok(kube::connect(self.node)?.unready().map(|why| format!("the API is not ready ({why})")))
    }
}

fn summary((name, node): (&String, &NodeObject)) -> KnownNode {
    KnownNode {
        name: name.clone(),
        address: node.address(),
        is_control_plane: node.is_control_plane(),
        is_ready: node.is_ready(),
    }
}
