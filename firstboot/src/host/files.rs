//! `write_files`, `ca_certs` and `ntp`.

use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use anyhow::Result;
use kimg_firstboot::config::cloud::{CaCerts, File};
use kimg_firstboot::config::yaml::Word;

use super::once::Once;
use crate::system::{self, PRIVATE, PUBLIC};

pub fn write(once: &Once, index: usize, file: &File) -> Result<()> {
    let path = file.path.as_str();
    once.run(&format!("file-{index}"), || {
        let existing = fs_err::metadata(path).ok().filter(|_| file.append);
        let mut content = Vec::new();
        if file.append {
            // After an interruption, the addition may be there already.
            let read = || Ok(system::read_if_present(path)?.unwrap_or_default());
            content = once.remember(&format!("file-{index}-before"), read)?;
        }
        content.extend(&file.content.0);
        let mode = file.mode.or(existing.as_ref().map(MetadataExt::mode)).unwrap_or(PUBLIC);
        let kept_owner = existing.map(|it| format!("{}:{}", it.uid(), it.gid()));
        install(path, &content, mode, file.owner.as_deref().or(kept_owner.as_deref()))
    })
}

/// The file appears whole, with its owner and mode, and nobody else can read it before.
pub fn install(path: &str, content: &[u8], mode: u32, owner: Option<&str>) -> Result<()> {
    system::write_durably_with(path.as_ref(), content, PRIVATE, &|draft| {
        if let Some(owner) = owner {
            system::run("chown", &["--", owner, &draft.path().to_string_lossy()])?;
        }
        Ok(draft.set_permissions(Permissions::from_mode(mode))?)
    })
}

/// Done at every boot, so that the bundle follows a newer image's.
pub fn trust(certificates: &CaCerts) -> Result<()> {
    if *certificates == CaCerts::default() {
        return Ok(());
    }
    for (number, pem) in (1..).zip(&certificates.trusted) {
        let path = format!("/usr/local/share/ca-certificates/kimg-{number}.crt");
        system::write(path, format!("{pem}\n"), PUBLIC)?;
    }
    if certificates.remove_defaults {
        system::write("/etc/ca-certificates.conf", "", PUBLIC)?;
    }
    let options: &[_] = if certificates.remove_defaults { &["--fresh"] } else { &[] };
    system::run("update-ca-certificates", options).map(drop)
}

pub fn set_time_servers(chosen: &[Word], platforms: Option<&str>) -> Result<()> {
    let mut servers: Vec<&str> = chosen.iter().map(|server| &**server).collect();
    servers.extend(platforms.filter(|_| chosen.is_empty()));
    if servers.is_empty() {
        return Ok(());
    }
    let config = format!("[Time]\nNTP={}\n", servers.join(" "));
    system::write("/run/systemd/timesyncd.conf.d/kimg.conf", config, PUBLIC)?;
    system::run("systemctl", &["try-restart", "--no-block", "systemd-timesyncd.service"]).map(drop)
}
