//! etcd's membership and maintenance, through its JSON gateway.

use std::fmt::Display;
use std::io::{BufRead, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use kimg_firstboot::config::{Host, Store};
use kimg_firstboot::pki::Subject;
use kimg_firstboot::remote::Etcd;
use serde::Deserialize;
use serde_json::{Value, json};

use super::joining::{Member, MemberId};
use super::seat::Seat;
use super::{LOOPBACK, Urls};
use crate::api::{Api, Credentials};
use crate::host;
use crate::node::Ca;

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
    fn at(own: &Seat, address: impl Display, store: Store) -> Result<Self> {
        let identity = own.node.own_identity(Ca::Etcd, &Subject::client("kimg:agent"))?;
        let (urls, ca) = (Urls(store), &own.secrets.etcd_ca.certificate);
        let api = Api::new(urls.client(address), ca, Credentials::of(&identity))?;
        Ok(Self { api, urls }.within(Duration::from_secs(5)))
    }

    pub fn of_own(own: &Seat, store: Store) -> Result<Self> {
        Self::at(own, LOOPBACK, store)
    }

    /// Fails unless the voter has a quorum behind it.
    pub(super) fn open(own: &Seat, voter: &Host, store: Store) -> Result<(Self, Vec<Member>)> {
        let address = *host::resolve(voter).first().context("its name does not resolve")?;
        let gateway = Self::at(own, address, store)?;
        let members = gateway.call("list", json!({ "linearizable": true }))?;
        Ok((gateway, members))
    }

    /// In the main store. The node's own comes first.
    pub fn of_any_voter(own: &Seat) -> Result<Self> {
        let mut seats = Vec::from_iter(own.node.config.cluster.etcd_seats());
        seats.sort_by_key(|seat| **seat != own.host);
        let found = seats.into_iter().find_map(|seat| Self::open(own, seat, Store::Main).ok());
        Ok(found.context("etcd has no quorum")?.0)
    }

    pub fn within(self, timeout: Duration) -> Self {
        Self { api: self.api.within(timeout), ..self }
    }

    /// Only the revision and the sizes.
    pub fn status(&self) -> Result<Etcd> {
        let status = self.api.write("POST", "/v3/maintenance/status", &json!({}))?;
        let number =
            |value: &Value| value.as_str().and_then(|it| it.parse().ok()).unwrap_or_default();
        let [revision, bytes, bytes_in_use] =
            [&status["header"]["revision"], &status["dbSize"], &status["dbSizeInUse"]].map(number);
        Ok(Etcd { revision, bytes, bytes_in_use, ..Etcd::default() })
    }

    pub fn report(&self) -> Result<Etcd> {
        let status = self.status()?;
        let listed = self.listed("list", json!({}))?;
        let voters =
            listed.iter().filter(|it| !it.is_learner).map(Listed::seat).collect::<Result<_>>()?;
        let versions = self.api.get("/version")?.unwrap_or_default();
        let cluster_version = versions["etcdcluster"].as_str().unwrap_or_default().into();
        Ok(Etcd { voters, cluster_version, ..status })
    }

    pub fn save_snapshot(&self, out: &mut dyn Write) -> Result<()> {
        for line in
            self.api.stream("POST", "/v3/maintenance/snapshot", Duration::from_secs(540))?.lines()
        {
            let part: Value = serde_json::from_str(&line?)?;
            let blob =
                part["result"]["blob"].as_str().with_context(|| format!("etcd says {part}"))?;
            out.write_all(&BASE64_STANDARD.decode(blob)?)?;
        }
        Ok(())
    }

    /// Also lifts the alarms for being full, which are raised again where that is still so. After a
    /// restore, some are those of members that no longer exist.
    pub fn defragment(&self) -> Result<()> {
        self.api.write("POST", "/v3/maintenance/defragment", &json!({}))?;
        let alarm = |request: Value| self.api.write("POST", "/v3/maintenance/alarm", &request);
        let raised = alarm(json!({ "action": "GET" }))?;
        let mut full =
            raised["alarms"].as_array().into_iter().flatten().filter(|it| it["alarm"] == "NOSPACE");
        full.try_for_each(|it| {
            alarm(json!({ "action": "DEACTIVATE", "alarm": "NOSPACE", "memberID": it["memberID"] }))
                .map(drop)
        })
    }

    pub fn remove_at(&self, seat: &Host) -> Result<()> {
        let members = self.call("list", json!({ "linearizable": true }))?;
        members.iter().filter(|it| it.seat == *seat).try_for_each(|it| self.remove(it.id))
    }

    /// Returns the seats of all members.
    pub(super) fn add_learner(&self, seat: &Host) -> Result<Vec<Host>> {
        let members =
            self.call("add", json!({ "peerURLs": [self.urls.peer(seat)], "isLearner": true }))?;
        Ok(members.into_iter().map(|member| member.seat).collect())
    }

    pub(super) fn promote(&self, member: MemberId) -> Result<()> {
        self.call("promote", json!({ "ID": member.0.to_string() })).map(drop)
    }

    pub(super) fn remove(&self, member: MemberId) -> Result<()> {
        self.call("remove", json!({ "ID": member.0.to_string() })).map(drop)
    }

    fn call(&self, verb: &str, request: Value) -> Result<Vec<Member>> {
        self.listed(verb, request)?.into_iter().map(Listed::probe).collect()
    }

    fn listed(&self, verb: &str, request: Value) -> Result<Vec<Listed>> {
        let reply = self.api.write("POST", &format!("/v3/cluster/member/{verb}"), &request)?;
        Ok(Vec::deserialize(&reply["members"])?)
    }
}

fn authority(url: &str) -> &str {
    url.trim_start_matches("https://")
}

impl Listed {
    fn seat(&self) -> Result<Host> {
        authority(&self.peer_urls[0]).split(':').next().unwrap_or_default().parse()
    }

    fn probe(self) -> Result<Member> {
        // A client URL holds the machine's own address, even if its seat's name has moved on.
        let mut addresses = self.client_urls.iter().flat_map(|url| authority(url).parse());
        let listens = |address: SocketAddr| {
            TcpStream::connect_timeout(&address, Duration::from_secs(1)).is_ok()
        };
        let (id, answers) = (MemberId(self.id.parse()?), addresses.any(listens));
        Ok(Member { id, seat: self.seat()?, is_learner: self.is_learner, answers })
    }
}
