//! The agents' API: over mutual TLS, a line of JSON asks and another answers.
//!
//! A caller needs a certificate from the agents' CA, whose key only operators, control planes and
//! etcd nodes have. Those nodes serve under that CA too. A worker has no CA's key, and must answer
//! before it has joined, so it proves only that it knows the join token.

mod messages;
mod wire;

use std::io::{self, Read, Take, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use rustls::crypto::CryptoProvider;
use rustls::server::WebPkiClientVerifier;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::messages::*;
pub use self::wire::Payload;
use crate::config::Role;
use crate::pki::{ALWAYS, Authority, Certificate, Facts, Identity, Key, Subject};

/// Only root can bind a port this low.
pub const PORT: u16 = 811;

/// Certificates name what an agent is, not where, so it can be reached through any tunnel.
const SERVER_NAME: &str = "agent.kimg.internal";
const TIMEOUT: Duration = Duration::from_secs(10);
const TIMEOUT_OF_DEEDS: Duration = Duration::from_secs(600);

/// Whoever holds the agents' CA calls under this name. A named operator cannot have it.
pub const KEY_HOLDER: &str = "kimg:key-holder";

pub fn crypto() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
    Arc::new(rustls::crypto::ring::default_provider())
}

fn trusting(authorities: &[Certificate]) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for authority in authorities {
        roots.add(authority.der()?)?;
    }
    Ok(roots)
}

/// The key never leaves this process, so its certificate need not end.
pub fn key_holder(agent_ca: &Authority) -> Result<Identity> {
    agent_ca.issue(&Subject::client(KEY_HOLDER), Key::generate()?, ALWAYS)
}

pub struct Client(Arc<ClientConfig>);

impl Client {
    /// For a node's calls to control planes and etcd nodes.
    pub fn of_peers(agent_ca: &Authority) -> Result<Self> {
        Self::new(&key_holder(agent_ca)?, std::slice::from_ref(&agent_ca.certificate))
    }

    pub fn new(own: &Identity, trusted: &[Certificate]) -> Result<Self> {
        let config = ClientConfig::builder_with_provider(crypto())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(trusting(trusted)?)
            .with_client_auth_cert(vec![own.certificate.der()?], own.key.der())?;
        Ok(Self(Arc::new(config)))
    }

    pub fn ask<T: DeserializeOwned>(&self, agent: TcpStream, request: &Request) -> Result<T> {
        self.exchange(agent, request, Payload::default(), &mut io::sink())
    }

    /// Sends `payload` after the request. What follows the answer goes to `sink`.
    pub fn exchange<T: DeserializeOwned>(
        &self,
        agent: TcpStream,
        request: &Request,
        payload: Payload,
        sink: &mut dyn Write,
    ) -> Result<T> {
        let connection = ClientConnection::new(self.0.clone(), SERVER_NAME.try_into()?)?;
        let mut stream = StreamOwned::new(connection, agent);
        prepare(&stream.sock, None)?;
        stream.conn.complete_io(&mut stream.sock)?;
        prepare(&stream.sock, Some(request))?;
        wire::send(&mut stream, request, payload)?;
        let (answer, mut rest) = wire::receive::<Result<T, String>>(&mut stream)?;
        io::copy(&mut rest, sink)?;
        ensure!(rest.limit() == 0, "the answer is cut short");
        answer.map_err(Error::msg)
    }
}

pub struct Call<'a> {
    /// The name in its certificate.
    pub caller: &'a str,
    pub request: Request,
    pub payload: Take<&'a mut dyn Read>,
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
        let callers = WebPkiClientVerifier::builder_with_provider(
            trusting(std::slice::from_ref(callers))?.into(),
            crypto(),
        );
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
        handle: impl FnOnce(Call) -> Result<(Value, Payload)>,
    ) -> Result<()> {
        let mut stream = StreamOwned::new(ServerConnection::new(self.0.clone())?, caller);
        prepare(&stream.sock, None)?;
        stream.conn.complete_io(&mut stream.sock)?;
        let certificate = stream.conn.peer_certificates().and_then(<[_]>::first);
        let caller = &Facts::of(certificate.context("no certificate")?)?.name;
        let outcome = wire::receive(&mut stream).and_then(|(request, mut rest)| {
            let len = rest.limit();
            let outcome =
                handle(Call { caller, request, payload: (&mut rest as &mut dyn Read).take(len) });
            // The caller reads no answer before it has sent all.
            io::copy(&mut rest, &mut io::sink())?;
            outcome
        });
        match outcome {
            Ok((answer, payload)) => wire::send(&mut stream, &Ok::<_, String>(answer), payload),
            Err(error) => {
                wire::send(&mut stream, &Err::<Value, _>(format!("{error:#}")), Payload::default())
            }
        }
    }
}

fn prepare(stream: &TcpStream, request: Option<&Request>) -> Result<()> {
    let timeout =
        if request.and_then(Request::deed).is_some() { TIMEOUT_OF_DEEDS } else { TIMEOUT };
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(timeout))?;
    Ok(stream.set_write_timeout(Some(timeout))?)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use time::OffsetDateTime;

    use super::*;
    use crate::config::Secrets;

    fn is_answered(client: Result<Client>, role: &Role) -> bool {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (server, mut handled) = (Server::new(role).unwrap(), false);
        let reply = std::thread::scope(|scope| {
            scope.spawn(|| {
                server.answer(listener.accept().unwrap().0, |_| {
                    handled = true;
                    Ok((7.into(), Payload::default()))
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
        assert!(is_answered(Client::of_peers(&own.agent_ca), &control_plane));
        let by_token = own.keys.join_token.authority().unwrap();
        let client = |issuer, trusted: &Authority| {
            Client::new(&key_holder(issuer)?, std::slice::from_ref(&trusted.certificate))
        };
        assert!(is_answered(client(&own.agent_ca, &by_token), &worker));
        assert!(!is_answered(Client::of_peers(&own.agent_ca), &worker));

        for issuer in [&by_token, &own.ca, &own.etcd_ca, &other.agent_ca] {
            assert!(!is_answered(client(issuer, &own.agent_ca), &control_plane));
            assert!(!is_answered(client(issuer, &by_token), &worker));
        }
    }
}
