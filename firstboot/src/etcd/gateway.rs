//! etcd's membership, through its JSON gateway.

use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result};
use kimg_firstboot::config::Host;
use kimg_firstboot::pki::{Key, Subject};
use kimg_firstboot::standing::Store;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Urls;
use super::joining::{Member, MemberId};
use super::seat::Seat;
use crate::host;
use crate::kube::api::{Api, Credentials};
use crate::plan::Ca;

/// A voter that has a quorum behind it.
pub struct Gateway {
    api: Api,
    urls: Urls,
}

#[derive(Deserialize)]
struct Listed {
    #[serde(rename = "ID")]
    id: String,
    #[serde(rename = "peerURLs")]
    peer_urls: [String; 1],
    /// Empty until it has first started.
    #[serde(default, rename = "clientURLs")]
    client_urls: Vec<String>,
    #[serde(default, rename = "isLearner")]
    is_learner: bool,
}

impl Gateway {
    pub fn open(own: &Seat, voter: &Host, store: Store) -> Result<(Self, Vec<Member>)> {
        let address = *host::resolve(voter).first().context("its name does not resolve")?;
        let identity =
            own.node.issue(Ca::Etcd, &Subject::client("kimg:agent"), Key::generate()?)?;
        let (urls, ca) = (Urls(store), &own.secrets.etcd_ca.certificate);
        let api = Api::new(urls.client(address), ca, Credentials::of(&identity))?;
        let gateway = Self { api: api.within(Duration::from_secs(5)), urls };
        let members = gateway.call("list", json!({ "linearizable": true }))?;
        Ok((gateway, members))
    }

    /// Returns the seats of all members.
    pub fn add_learner(&self, seat: &Host) -> Result<Vec<Host>> {
        let members =
            self.call("add", json!({ "peerURLs": [self.urls.peer(seat)], "isLearner": true }))?;
        Ok(members.into_iter().map(|member| member.seat).collect())
    }

    pub fn promote(&self, member: MemberId) -> Result<()> {
        self.call("promote", json!({ "ID": member.0.to_string() })).map(drop)
    }

    pub fn remove(&self, member: MemberId) -> Result<()> {
        self.call("remove", json!({ "ID": member.0.to_string() })).map(drop)
    }

    fn call(&self, verb: &str, request: Value) -> Result<Vec<Member>> {
        let reply = self.api.write("POST", &format!("/v3/cluster/member/{verb}"), &request)?;
        Vec::<Listed>::deserialize(&reply["members"])?.into_iter().map(Listed::probe).collect()
    }
}

impl Listed {
    fn probe(self) -> Result<Member> {
        let authority = |url: &'_ str| url.trim_start_matches("https://").to_owned();
        let seat = authority(&self.peer_urls[0]).split(':').next().unwrap_or_default().parse()?;
        // A client URL holds the machine's own address, even if its seat's name has moved on.
        let mut addresses = self.client_urls.iter().flat_map(|url| authority(url).parse());
        let listens = |address: SocketAddr| {
            TcpStream::connect_timeout(&address, Duration::from_secs(1)).is_ok()
        };
        let (id, answers) = (MemberId(self.id.parse()?), addresses.any(listens));
        Ok(Member { id, seat, is_learner: self.is_learner, answers })
    }
}
