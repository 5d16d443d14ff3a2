//! The agents' API: over mutual TLS, a line of JSON asks and another answers.
//!
//! A caller needs a certificate from the agents' CA, whose key only operators, control planes and
//! etcd nodes have. Those nodes serve under that CA too. A worker has no CA's key, and must answer
//! before it has joined, so it proves only that it knows the join token.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use rustls::crypto::CryptoProvider;
use rustls::server::WebPkiClientVerifier;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::{Component, DnsName, EtcdSecrets, Host, Role, Secrets, Version};
use crate::pki::{ALWAYS, Authority, Certificate, Key, Subject};
use crate::standing::{Nonce, Standing, Store};

/// Only root can bind a port this low.
pub const PORT: u16 = 811;

/// Certificates name what an agent is, not where, so it can be reached through any tunnel.
const SERVER_NAME: &str = "agent.kimg.internal";
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_MESSAGE: u64 = 16 << 20;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Gives an `Option<Peer>`.
    Peer(Store),
    /// Gives a [`Status`].
    Status,
    /// Gives the text of a component's journal, or of the agent's.
    Logs { component: Option<Component>, lines: u32 },
    /// Lets the blank node that has this nonce found a cluster.
    Permit(Nonce),
}

/// What a control plane or an etcd node tells the others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub seat: Host,
    pub name: DnsName,
    pub standing: Standing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub name: DnsName,
    pub standing: Option<Standing>,
    /// What the node waits for or has failed at. A healthy one has nothing here.
    pub trouble: Option<String>,
    /// What its metadata asked for in vain.
    pub refusals: Vec<String>,
    /// The cluster's nodes, as this one last saw them in the API.
    pub nodes: Vec<KnownNode>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownNode {
    pub name: String,
    pub address: Option<Ipv4Addr>,
    pub is_control_plane: bool,
    pub is_ready: bool,
}

pub fn crypto() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
    Arc::new(rustls::crypto::ring::default_provider())
}

fn trusting(ca: &Certificate) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add(ca.der()?)?;
    Ok(roots)
}

pub struct Client(Arc<ClientConfig>);

impl Client {
    /// For control planes and etcd nodes.
    pub fn of_peers(secrets: &EtcdSecrets) -> Result<Self> {
        Self::new(&secrets.agent_ca, &secrets.agent_ca)
    }

    pub fn of_workers(secrets: &Secrets) -> Result<Self> {
        Self::new(&secrets.agent_ca, &secrets.join_token.authority()?)
    }

    fn new(issuer: &Authority, trusted: &Authority) -> Result<Self> {
        // The key never leaves this process, so its certificate need not end.
        let own = issuer.issue(&Subject::client("kimg:operator"), Key::generate()?, ALWAYS)?;
        let config = ClientConfig::builder_with_provider(crypto())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(trusting(&trusted.certificate)?)
            .with_client_auth_cert(vec![own.certificate.der()?], own.key.der())?;
        Ok(Self(Arc::new(config)))
    }

    pub fn ask<T: DeserializeOwned>(&self, agent: TcpStream, request: &Request) -> Result<T> {
        let connection = ClientConnection::new(self.0.clone(), SERVER_NAME.try_into()?)?;
        let mut stream = StreamOwned::new(connection, prepared(agent)?);
        send(&mut stream, &(Version::<1>, request))?;
        receive::<Result<T, String>>(&mut stream)?.map_err(Error::msg)
    }
}

pub struct Server(Arc<ServerConfig>);

impl Server {
    pub fn new(role: &Role) -> Result<Self> {
        let (issuer, callers) = match role {
            Role::ControlPlane { secrets, .. } => {
                (secrets.agent_ca.clone(), &secrets.agent_ca.certificate)
            }
            Role::Etcd { secrets, .. } => (secrets.agent_ca.clone(), &secrets.agent_ca.certificate),
            Role::Worker(invitation) => (invitation.join_token.authority()?, &invitation.agent_ca),
        };
        let subject = Subject::server("kimg:agent", vec![SERVER_NAME.into()]);
        let own = issuer.issue(&subject, Key::generate()?, ALWAYS)?;
        let callers =
            WebPkiClientVerifier::builder_with_provider(trusting(callers)?.into(), crypto());
        let mut config = ServerConfig::builder_with_provider(crypto())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(callers.build()?)
            .with_single_cert(vec![own.certificate.der()?], own.key.der())?;
        config.send_tls13_tickets = 0;
        Ok(Self(Arc::new(config)))
    }

    pub fn answer(
        &self,
        caller: TcpStream,
        handle: impl FnOnce(Request) -> Result<serde_json::Value>,
    ) -> Result<()> {
        let mut stream =
            StreamOwned::new(ServerConnection::new(self.0.clone())?, prepared(caller)?);
        stream.conn.complete_io(&mut stream.sock)?;
        let request = receive::<(Version<1>, Request)>(&mut stream);
        let reply = request.and_then(|(_, request)| handle(request));
        send(&mut stream, &reply.map_err(|error| format!("{error:#}")))
    }
}

fn prepared(stream: TcpStream) -> Result<TcpStream> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    Ok(stream)
}

fn send(stream: &mut impl Write, message: &impl Serialize) -> Result<()> {
    stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())?;
    Ok(stream.flush()?)
}

fn receive<T: DeserializeOwned>(stream: &mut impl Read) -> Result<T> {
    let mut line = String::new();
    BufReader::new(stream.take(MAX_MESSAGE)).read_line(&mut line)?;
    serde_json::from_str(&line).context("the message is not understood")
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use time::OffsetDateTime;

    use super::*;

    fn is_answered(client: Result<Client>, role: &Role) -> bool {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (server, mut handled) = (Server::new(role).unwrap(), false);
        let reply = std::thread::scope(|scope| {
            scope.spawn(|| {
                server.answer(listener.accept().unwrap().0, |_| {
                    handled = true;
                    Ok(7.into())
                })
            });
            client.unwrap().ask::<u8>(stream, &Request::Status).ok()
        });
        assert_eq!(reply, handled.then_some(7));
        handled
    }

    #[test]
    fn only_the_clusters_operator_is_answered_and_no_worker_passes_for_a_control_plane() {
        let generate = || Secrets::generate(OffsetDateTime::now_utc()).unwrap();
        let (own, other) = (generate(), generate());
        let (control_plane, worker) = (Role::control_plane(own.clone()), Role::worker(&own));
        assert!(is_answered(Client::of_peers(&own.for_etcd()), &control_plane));
        assert!(is_answered(Client::of_workers(&own), &worker));
        assert!(!is_answered(Client::of_peers(&own.for_etcd()), &worker));

        let by_token = own.join_token.authority().unwrap();
        for issuer in [&by_token, &own.ca, &own.etcd_ca, &other.agent_ca] {
            assert!(!is_answered(Client::new(issuer, &own.agent_ca), &control_plane));
            assert!(!is_answered(Client::new(issuer, &by_token), &worker));
        }
    }
}
