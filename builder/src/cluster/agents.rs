//! Reaching nodes' agents: directly, through a SOCKS proxy, or through a bastion.

use std::io::ErrorKind::WouldBlock;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::process::{Child, Stdio};
use std::sync::RwLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use kimg_firstboot::config::{Edition, Host, Keys, RoleName, Settings, WorkerAuthorities};
use kimg_firstboot::remote::{self, Client, Current, Payload, Request};
use serde::de::DeserializeOwned;

use super::credential::Credential;
use crate::problem::Problem;
use crate::{parallel, process, socks, web};

const CONNECT_WITHIN: Duration = Duration::from_secs(4);
const AT_ONCE: usize = 64;

pub struct Route {
    proxy: Option<SocketAddr>,
    tunnel: Option<Child>,
}

impl Route {
    pub fn through(proxy: Option<SocketAddr>) -> Self {
        Self { proxy, tunnel: None }
    }

    /// ssh may ask at the terminal, and listens only once it has logged in.
    pub fn through_bastion(host: &str) -> Result<Self> {
        let proxy = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let mut ssh = process::tethered("ssh");
        ssh.args(["-N", "-oExitOnForwardFailure=yes", "-oLogLevel=error", "-oControlPath=none"]);
        let mut ssh =
            ssh.args(["-D", &proxy.to_string(), "--", host]).stdin(Stdio::null()).spawn()?;
        while TcpStream::connect(proxy).is_err() {
            let failure =
                || Problem::new(format!("cannot log in to {host}")).hint("try `ssh` by itself");
            ensure!(ssh.try_wait()?.is_none(), failure());
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(Self { proxy: Some(proxy), tunnel: Some(ssh) })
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

impl Drop for Route {
    fn drop(&mut self) {
        let _it_may_have_ended =
            self.tunnel.as_mut().map(|ssh| ssh.kill().and_then(|()| ssh.wait()));
    }
}

pub struct Agents {
    /// What the cluster file says.
    pub wanted: Settings,
    /// The newest that any control plane has, or else the file's. Its keys may be the operator's.
    pub current: Edition,
    /// Whether a control plane has answered.
    pub is_heard: bool,
    pub credential: Credential,
    of_listed: Client,
    of_workers: RwLock<Option<Client>>,
    route: Route,
}

impl Agents {
    pub fn meet(
        wanted: Settings,
        credential: Credential,
        keys: Option<Keys>,
        route: Route,
    ) -> Result<Self> {
        let of_listed =
            Client::new(&credential.identity, std::slice::from_ref(&credential.agent_ca))?;
        let current =
            Edition { settings: wanted.clone(), passwords: [].into(), keys, join_token: None };
        let mut agents = Self {
            wanted,
            current,
            is_heard: false,
            credential,
            of_listed,
            of_workers: None.into(),
            route,
        };
        agents.refresh().map(|()| agents)
    }

    /// Asks the control planes for their editions.
    pub fn refresh(&mut self) -> Result<()> {
        let mut hosts = self.current.settings.control_plane.clone();
        hosts.extend(
            self.wanted
                .control_plane
                .iter()
                .filter(|it| !self.current.settings.control_plane.contains(it))
                .cloned(),
        );
        let heard =
            self.ask_each::<Current>(&hosts, &Request::Edition).into_iter().flat_map(|(_, it)| it);
        let mut heard: Vec<_> = heard.collect();
        heard.sort_by_key(|it| it.edition.settings.revision);

        let keys =
            heard.iter().filter_map(|it| it.edition.keys.clone()).chain(self.current.keys.take());
        let keys = keys.reduce(Keys::joined);
        // Only the newest count: a control plane that was left behind still names retired tokens.
        let own = keys.as_ref().map(Keys::worker_authorities).transpose()?;
        let authorities = heard.iter().flat_map(|it| &it.worker_authorities).chain(&own);
        self.trust(authorities.max_by_key(|it| it.generation))?;
        if let Some(newest) = heard.pop() {
            (self.current, self.is_heard) = (newest.edition, true);
        }
        self.current.keys = keys;
        Ok(())
    }

    /// A worker answers under the join token that it has.
    pub fn expect_tokens_of(&self, keys: &Keys) -> Result<()> {
        self.trust(Some(&keys.worker_authorities()?))
    }

    fn trust(&self, authorities: Option<&WorkerAuthorities>) -> Result<()> {
        let client = authorities.map(|it| Client::new(&self.credential.identity, &it.certificates));
        *self.of_workers.write().unwrap() = client.transpose()?;
        Ok(())
    }

    pub fn cluster(&self) -> &Settings {
        &self.current.settings
    }

    /// The etcd nodes, then the control planes.
    pub fn listed(&self) -> Vec<Host> {
        [&self.cluster().etcd[..], &self.cluster().control_plane].concat()
    }

    pub fn role_of(&self, host: &Host) -> RoleName {
        let lists = |list: fn(&Settings) -> &Vec<Host>| {
            [self.cluster(), &self.wanted].iter().any(|it| list(it).contains(host))
        };
        match (lists(|it| &it.control_plane), lists(|it| &it.etcd)) {
            (true, _) => RoleName::ControlPlane,
            (_, true) => RoleName::Etcd,
            _ => RoleName::Worker,
        }
    }

    pub fn ask<T: DeserializeOwned>(&self, host: &Host, request: &Request) -> Result<T> {
        self.exchange(host, request, Payload::default(), &mut std::io::sink())
    }

    pub fn exchange<T: DeserializeOwned>(
        &self,
        host: &Host,
        request: &Request,
        payload: Payload,
        sink: &mut dyn Write,
    ) -> Result<T> {
        let of_workers = self.of_workers.read().unwrap();
        let role = self.role_of(host);
        let client = match role {
            RoleName::Worker => of_workers.as_ref().context("no control plane vouches for it")?,
            _ => &self.of_listed,
        };
        let stream = self.route.connect(&host.to_string()).context("no answer")?;
        client.exchange(stream, request, payload, sink).map_err(|error| {
            if error.downcast_ref().map(std::io::Error::kind) == Some(WouldBlock) {
                anyhow!("{host} did not answer in time")
            } else if role == RoleName::Worker && web::is_about_a_certificate(error.as_ref()) {
                anyhow!("its join token is retired, or it is no worker of this cluster")
            } else {
                error
            }
        })
    }

    pub fn ask_each<T>(&self, hosts: &[Host], request: &Request) -> Vec<(Host, Result<T>)>
    where
        T: DeserializeOwned + Send,
    {
        let ask = |host: &Host| Ok((host.clone(), self.ask(host, request)));
        parallel::map(hosts, AT_ONCE, ask).expect("each answer holds its own failure")
    }
}
