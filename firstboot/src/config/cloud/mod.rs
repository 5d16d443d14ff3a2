//! The cloud-config that a node acts on, with cloud-init's meaning.

mod accounts;
mod files;
mod storage;

use std::fmt;

use anyhow::Result;
use serde::{Serialize, Serializer};
use serde_json::Value;

use super::DnsName;
use super::yaml::{Field, Word};
pub use accounts::{Accounts, Password, PlatformKey, User};
pub use files::{File, NodePath};
pub use storage::{DiskChoice, FileSystem, Install, Mount, Volume};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct CloudConfig {
    pub hostname: Option<DnsName>,
    pub fqdn: Option<DnsName>,
    pub prefer_fqdn: bool,
    pub accounts: Accounts,
    pub files: Vec<File>,
    pub mounts: Vec<Mount>,
    pub volumes: Vec<Volume>,
    pub install: Option<Install>,
    pub time_servers: Vec<Word>,
    pub ca_certs: CaCerts,
    pub pods_reach_metadata: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct CaCerts {
    pub remove_defaults: bool,
    pub trusted: Vec<String>,
}

pub struct Commands {
    pub bootcmd: Option<Hidden>,
    pub runcmd: Option<Hidden>,
}

impl CloudConfig {
    /// Those that `kimg cluster apply` changes. The rest take effect only at a node's first boot.
    pub fn take_live_keys(&mut self, newer: Self) {
        (self.accounts, self.time_servers, self.ca_certs) =
            (newer.accounts, newer.time_servers, newer.ca_certs);
    }

    pub fn read(root: &Field) -> Result<(Self, Commands)> {
        let hostname: Option<DnsName> = root.take("hostname")?;
        let dotted = hostname.clone().filter(|name| name.as_str().contains('.'));
        let fqdn = root.take::<Option<DnsName>>("fqdn")?.or(dotted);
        for (key, instead) in [
            ("manage_etc_hosts", "the node's name always resolves; append others in `write_files`"),
            ("preserve_hostname", "an image has no name of its own to keep"),
        ] {
            if !root.is_on(key).is_ok_and(|on| !on) {
                root.get(key).refuse(instead);
            }
        }
        let volumes = storage::volumes(&root.get("volumes"))?;
        let config = Self {
            hostname: hostname.or(fqdn.clone()).map(|name| name.first_label()),
            fqdn,
            prefer_fqdn: root.is_on("prefer_fqdn_over_hostname")?,
            accounts: root.read()?,
            files: files::read(&root.get("write_files"), &volumes)?,
            mounts: storage::mounts(root)?,
            volumes,
            install: root.take("install")?,
            time_servers: time_servers(&root.get("ntp"))?,
            ca_certs: ca_certs(&root.get("ca_certs"))?,
            pods_reach_metadata: root.is_on("pods_reach_metadata")?,
        };
        let (bootcmd, runcmd) = (script(&root.get("bootcmd"))?, script(&root.get("runcmd"))?);
        Ok((config, Commands { bootcmd, runcmd }))
    }
}

fn time_servers(ntp: &Field) -> Result<Vec<Word>> {
    let client = ntp.get("ntp_client");
    if client.is_given() && client.value != "auto" && client.value != "systemd-timesyncd" {
        client.refuse("the servers are given to systemd-timesyncd");
    }
    let servers = [ntp.take::<Vec<Word>>("servers")?, ntp.take("pools")?].concat();
    Ok(if ntp.is_off("enabled")? { Vec::new() } else { servers })
}

fn ca_certs(field: &Field) -> Result<CaCerts> {
    let pem = |text: &str| text.contains("-----BEGIN CERTIFICATE-----").then(|| text.trim().into());
    let trusted = field.get("trusted").items();
    let trusted = trusted.iter().map(|item| item.text_as("a certificate in PEM form", pem));
    Ok(CaCerts {
        remove_defaults: field.is_on("remove_defaults")?,
        trusted: trusted.collect::<Result<_>>()?,
    })
}

/// Text is a line for the shell; a list is a command whose words reach it as they are.
fn script(commands: &Field) -> Result<Option<Hidden>> {
    let mut lines = Vec::new();
    for command in commands.items().iter().filter(|command| command.is_given()) {
        lines.push(match command.value {
            Value::Array(_) => {
                let quote = |word: &String| format!("'{}'", word.replace('\'', r"'\''"));
                command.read::<Vec<String>>()?.iter().map(quote).collect::<Vec<_>>().join(" ")
            }
            _ => command.read()?,
        });
    }
    Ok((!lines.is_empty()).then(|| Hidden(format!("#!/bin/sh\n{}\n", lines.join("\n")).into())))
}

/// Content that may be a secret, and so is shown only as its digest.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Hidden(pub Vec<u8>);

impl fmt::Debug for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sha256:{}", hex::encode(crate::sha256(&self.0)))
    }
}

impl Serialize for Hidden {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{self:?}"))
    }
}
