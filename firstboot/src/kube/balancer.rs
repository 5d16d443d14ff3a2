//! The node's own balancer in front of the API servers. It passes TLS through untouched.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use kimg_firstboot::config::API_PORT;
use kimg_firstboot::pki::random;
use kimg_firstboot::splice::splice;
use serde::Deserialize;

use crate::api::{Api, Credentials, Objects};
use crate::host;
use crate::node::Node;
use crate::system::{self, PUBLIC};

/// Only root can bind a port this low, so nobody else can stand in while the agent restarts.
pub const ADDRESS: &str = "127.0.0.1:812";

/// Where API servers announce themselves.
pub const ANNOUNCEMENTS: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices\
                                 ?fieldSelector=metadata.name=kubernetes";
const LAST_ANNOUNCED: &str = "/var/lib/kimg/api-servers.v1.json";

#[derive(PartialEq, Deserialize)]
pub struct EndpointSlice {
    endpoints: Option<Vec<Endpoint>>,
}

#[derive(PartialEq, Deserialize)]
struct Endpoint {
    addresses: Vec<String>,
}

#[derive(Default)]
struct Server {
    is_ready: bool,
    connections: Vec<Weak<TcpStream>>,
}

pub struct Balancer<'a> {
    node: &'a Node<'a>,
    announced: Mutex<BTreeSet<Ipv4Addr>>,
    servers: Mutex<BTreeMap<Ipv4Addr, Server>>,
    last_complaint: Mutex<String>,
}

impl<'a> Balancer<'a> {
    pub fn new(node: &'a Node) -> Self {
        // It only adds to `control_plane`, so a file that cannot be read is no loss.
        let saved = fs_err::read(LAST_ANNOUNCED).unwrap_or_default();
        let announced = Mutex::new(serde_json::from_slice(&saved).unwrap_or_default());
        let last_complaint = Mutex::new("no entry of control_plane has answered".into());
        Self { node, announced, servers: Mutex::default(), last_complaint }
    }

    pub fn learn(&self, slices: &Objects<EndpointSlice>) -> Result<()> {
        let endpoints = slices.values().flat_map(|slice| slice.endpoints.iter().flatten());
        let addresses = endpoints.flat_map(|it| &it.addresses).flat_map(|it| it.parse());
        let addresses: BTreeSet<Ipv4Addr> = addresses.collect();
        let mut announced = self.announced.lock().unwrap();
        if !addresses.is_empty() && addresses != *announced {
            system::write(LAST_ANNOUNCED, serde_json::to_vec(&addresses)?, PUBLIC)?;
            *announced = addresses;
        }
        Ok(())
    }

    /// Why no server is ready, if none is.
    pub fn complaint(&self) -> Option<String> {
        (!self.has_ready_server()).then(|| self.last_complaint.lock().unwrap().clone())
    }

    fn has_ready_server(&self) -> bool {
        self.servers.lock().unwrap().values().any(|server| server.is_ready)
    }

    pub fn keep_checking(&self) -> ! {
        let mut clients = BTreeMap::new();
        loop {
            let listed = self.node.config.cluster.control_plane.iter().flat_map(host::resolve);
            let mut addresses: BTreeSet<_> = listed.collect();
            addresses.extend(self.announced.lock().unwrap().iter());
            // One that is no longer listed is checked for as long as it is ready.
            addresses.extend(self.servers.lock().unwrap().keys());
            clients.retain(|address, _| addresses.contains(address));
            for address in addresses {
                clients.entry(address).or_insert_with(|| self.client_of(address));
            }
            thread::scope(|scope| {
                for (address, client) in &clients {
                    let check = move || {
                        client.as_ref().map_or_else(|it| Some(it.to_string()), Api::unready)
                    };
                    scope.spawn(move || self.note(*address, check()));
                }
            });
            thread::sleep(Duration::from_millis(if self.has_ready_server() { 2000 } else { 200 }));
        }
    }

    fn client_of(&self, address: Ipv4Addr) -> Result<Api> {
        let (server, ca) = (format!("https://{address}:{API_PORT}"), self.node.config.role.ca());
        Ok(Api::new(server, ca, Credentials::None)?.within(Duration::from_secs(4)))
    }

    fn note(&self, address: Ipv4Addr, complaint: Option<String>) {
        let is_ready = complaint.is_none();
        if let Some(complaint) = complaint {
            *self.last_complaint.lock().unwrap() = format!("{address}: {complaint}");
        }
        let mut servers = self.servers.lock().unwrap();
        servers.entry(address).or_default().is_ready = is_ready;
        // A dead machine closes nothing, and its clients would wait on it for most of a minute.
        if !is_ready && servers.values().any(|server| server.is_ready) {
            let connections = servers.remove(&address).into_iter().flat_map(|it| it.connections);
            for connection in connections.filter_map(|connection| connection.upgrade()) {
                let _ = connection.shutdown(Shutdown::Both);
            }
        }
    }

    pub fn serve(&self, listener: &TcpListener) {
        thread::scope(|scope| {
            for client in listener.incoming().flatten() {
                // The client sees its connection closed, and tries again.
                scope.spawn(move || self.carry(&client).ok());
            }
        });
    }

    fn carry(&self, client: &TcpStream) -> Result<()> {
        let servers = self.servers.lock().unwrap();
        let rank = |(address, server): (&Ipv4Addr, &Server)| {
            (!server.is_ready, *address != self.node.link.address, random::<2>(), *address)
        };
        let ranked: BTreeSet<_> = servers.iter().map(rank).collect();
        drop(servers);

        let connect = |(.., address): (_, _, _, Ipv4Addr)| {
            let server = (address, API_PORT).into();
            Some((address, TcpStream::connect_timeout(&server, Duration::from_secs(1)).ok()?))
        };
        let (address, server) = ranked.into_iter().find_map(connect).context("no API server")?;
        let server = Arc::new(server);
        let mut servers = self.servers.lock().unwrap();
        let connections = &mut servers.entry(address).or_default().connections;
        connections.retain(|connection| connection.strong_count() > 0);
        connections.push(Arc::downgrade(&server));
        drop(servers);
        Ok(splice(client, &server)?)
    }
}
