//! The ports on the host's loopback that lead into a throw-away cluster.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kimg_firstboot::remote;
use kimg_firstboot::splice::splice;

use crate::socks;

pub struct Doors {
    /// Each cluster's, with where its API is to be looked for, in order.
    pub apis: Vec<(TcpListener, Vec<Ipv4Addr>)>,
    /// A SOCKS proxy, which reaches nothing but agents.
    pub agents: TcpListener,
}

pub fn listen() -> Result<TcpListener> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?)
}

/// Leads each client to the first of `servers` that is up, as an outside balancer would.
pub fn lead_to_api(door: &TcpListener, servers: &[SocketAddr]) {
    carry(door, |_| {
        servers.iter().find_map(|server| connect(*server).ok()).context("all are down")
    });
}

pub fn lead_to_agents(door: &TcpListener, locate: impl Fn(&str) -> Result<SocketAddr> + Sync) {
    carry(door, |client| {
        socks::accept(client, |host, port| {
            ensure!(port == remote::PORT, "not an agent's port");
            connect(locate(host)?)
        })
    });
}

fn carry(door: &TcpListener, open: impl Fn(&TcpStream) -> Result<TcpStream> + Sync) {
    thread::scope(|scope| {
        for client in door.incoming().flatten() {
            let open = &open;
            scope.spawn(move || open(&client).map(|server| splice(&client, &server)).ok());
        }
    });
}

fn connect(server: SocketAddr) -> Result<TcpStream> {
    Ok(TcpStream::connect_timeout(&server, Duration::from_secs(1))?)
}
