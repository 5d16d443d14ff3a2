//! Reaching nodes' agents, directly or through a SOCKS proxy.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result};
use kimg_firstboot::config::{Host, Secrets, Settings};
use kimg_firstboot::remote::{self, Client, Request};
use serde::de::DeserializeOwned;

use crate::socks;

const CONNECT_WITHIN: Duration = Duration::from_secs(4);
const AT_ONCE: usize = 64;

pub struct Agents {
    pub cluster: Settings,
    of_listed: Client,
    of_workers: Client,
    proxy: Option<SocketAddr>,
}

impl Agents {
    pub fn new(settings: Settings, secrets: &Secrets, proxy: Option<SocketAddr>) -> Result<Self> {
        Ok(Self {
            cluster: settings,
            of_listed: Client::of_peers(&secrets.for_etcd())?,
            of_workers: Client::of_workers(secrets)?,
            proxy,
        })
    }

    /// Whether it is a control plane or an etcd node.
    pub fn is_listed(&self, host: &Host) -> bool {
        self.cluster.control_plane.contains(host) || self.cluster.etcd.contains(host)
    }

    pub fn ask<T: DeserializeOwned>(&self, host: &Host, request: &Request) -> Result<T> {
        let client = if self.is_listed(host) { &self.of_listed } else { &self.of_workers };
        client.ask(self.connect(&host.to_string()).context("no answer")?, request)
    }

    pub fn ask_each<T>(&self, hosts: &[Host], request: &Request) -> Vec<(Host, Result<T>)>
    where
        T: DeserializeOwned + Send,
    {
        let ask_together = |hosts: &[Host]| {
            std::thread::scope(|scope| {
                let ask = |host: &Host| (host.clone(), self.ask(host, request));
                let threads: Vec<_> = hosts.iter().map(|it| scope.spawn(move || ask(it))).collect();
                threads.into_iter().map(|it| it.join().expect("no panic")).collect::<Vec<_>>()
            })
        };
        hosts.chunks(AT_ONCE).flat_map(ask_together).collect()
    }

    fn connect(&self, host: &str) -> Result<TcpStream> {
        if let Some(proxy) = &self.proxy {
            let stream = TcpStream::connect_timeout(proxy, CONNECT_WITHIN);
            let stream = stream.with_context(|| format!("the proxy at {proxy}"))?;
            stream.set_read_timeout(Some(CONNECT_WITHIN))?;
            return socks::connect(stream, host, remote::PORT);
        }
        let address = (host, remote::PORT).to_socket_addrs()?.find(SocketAddr::is_ipv4);
        Ok(TcpStream::connect_timeout(&address.context("no IPv4 address")?, CONNECT_WITHIN)?)
    }
}
