//! Finds and reads the NoCloud seed.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use kimg_firstboot::config::user_data::UserData;
use kimg_firstboot::config::{DnsName, redact};
use kimg_firstboot::layout::SEED_FOLDER;
use serde::Deserialize;

use crate::step::Poll;
use crate::system;

const FOLDERS: [&str; 2] = [SEED_FOLDER, "/var/lib/cloud/seed/nocloud"];
const VOLUMES: [&str; 2] = ["/dev/disk/by-label/cidata", "/dev/disk/by-label/CIDATA"];
const MOUNT_POINT: &str = "/run/kimg/cidata";

#[derive(Debug)]
pub struct Metadata {
    pub hostname: Option<DnsName>,
    pub user_data: UserData,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct MetaData {
    local_hostname: Option<DnsName>,
}

impl Metadata {
    fn parse(meta_data: &[u8], user_data: &[u8]) -> Result<Self> {
        let meta_data = meta_data.strip_prefix("\u{feff}".as_bytes()).unwrap_or(meta_data);
        let meta_data: Option<MetaData> = yaml_serde::from_slice(meta_data)
            .map_err(|error| anyhow!("meta-data: {}", redact(&error.to_string())))?;
        let user_data = UserData::parse(user_data).context("user-data")?;
        let hostname = user_data.hostname.clone().or(meta_data.unwrap_or_default().local_hostname);
        Ok(Self { hostname, user_data })
    }

    fn read(folder: &str) -> Result<Self> {
        let read = |name| fs_err::read(Path::new(folder).join(name));
        Self::parse(&read("meta-data")?, &read("user-data")?)
    }
}

pub fn find() -> Result<Poll<Metadata>> {
    let present = |path: &&str| Path::new(path).exists();
    let metadata = if let Some(folder) = FOLDERS.into_iter().find(present) {
        Metadata::read(folder)
    } else if let Some(volume) = VOLUMES.into_iter().find(present) {
        let options = "ro,nodev,noexec,X-mount.mkdir";
        system::run("mount", &["-t", "vfat,iso9660", "-o", options, volume, MOUNT_POINT])?;
        let metadata = Metadata::read(MOUNT_POINT);
        system::run("umount", &[MOUNT_POINT])?;
        metadata
    } else {
        return Ok(Poll::Pending("a NoCloud seed: attach a volume labelled cidata".into()));
    };
    metadata.map(Poll::Ready).context("the seed cannot be used, so nothing was changed")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_data_names_the_host_before_meta_data_does() {
        let name = |meta_data: &str, user_data: &str| {
            let metadata = Metadata::parse(meta_data.as_bytes(), user_data.as_bytes()).unwrap();
            metadata.hostname.map(String::from)
        };
        let meta_data = "\u{feff}instance-id: 7\r\nlocal-hostname: One\r\n";
        assert_eq!(name(meta_data, "").unwrap(), "one");
        assert_eq!(name(meta_data, "#cloud-config\nhostname: two").unwrap(), "two");
        assert_eq!(name("", ""), None);
    }
}
