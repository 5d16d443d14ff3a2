//! The machine's disks, and what is on them.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use kimg_firstboot::config::cloud::DiskChoice;
use serde_json::Value;

use crate::system;

/// As lsblk describes it.
pub struct Device(Value);

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Blank,
    FileSystem {
        uuid: String,
        label: String,
    },
    /// Partitions, or part of an array, a volume group and so on.
    Other,
}

/// The disks and partitions that take writes and are not mounted, in the order of their paths.
pub fn list() -> Result<Vec<Device>> {
    let columns = "--output=PATH,TYPE,SIZE,SERIAL,WWN,RO,RM,MOUNTPOINT";
    let listing = system::run("lsblk", &["--json", "--list", "--bytes", "--sort=PATH", columns])?;
    let listing: Value = serde_json::from_str(&listing)?;
    let is_free = |it: &&Value| it["mountpoint"].is_null() && it["ro"] == false && it["size"] != 0;
    let free = listing["blockdevices"].as_array().into_iter().flatten().filter(is_free);
    // A container sees its host's disks listed, but has no files for them.
    Ok(free.cloned().map(Device).filter(|device| Path::new(device.path()).exists()).collect())
}

impl Device {
    fn text(&self, column: &str) -> &str {
        self.0[column].as_str().unwrap_or_default().trim()
    }

    pub fn path(&self) -> &str {
        self.text("path")
    }

    pub fn is_whole(&self) -> bool {
        self.text("type") == "disk"
    }

    pub fn fits(&self, wanted: &DiskChoice) -> bool {
        let (text, is_disk) = (|column| self.text(column), self.is_whole());
        match wanted {
            DiskChoice::Path(path) => {
                let real = |path| std::fs::canonicalize(path).ok();
                real(path.as_str()).is_some_and(|path| Some(path) == real(text("path")))
            }
            DiskChoice::Serial(serial) => {
                is_disk && !serial.is_empty() && text("serial") == &**serial
            }
            DiskChoice::Wwn(wwn) => {
                is_disk && !wwn.is_empty() && DiskChoice::wwn(text("wwn")) == *wanted
            }
            DiskChoice::Size(least, most) => {
                let is_sized =
                    self.0["size"].as_u64().is_some_and(|size| (*least..=*most).contains(&size));
                is_disk && is_sized && self.0["rm"] == false
            }
        }
    }
}

/// Blank means that blkid knows no signature on it. Zeros cannot be asked for, since a new
/// encrypted cloud disk reads as noise.
pub fn probe(path: &str) -> Result<Content> {
    const NOTHING_FOUND: i32 = 2;
    let output = Command::new("blkid").args(["--probe", "--output=export", path]).output();
    let output = output.context("cannot run blkid")?;
    let text = String::from_utf8_lossy(&output.stdout);
    let tag = |name| text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    // blkid says the same of a disk that it cannot read.
    let is_readable = || {
        let read = |mut disk| std::io::Read::read_exact(&mut disk, &mut [0; 4096]);
        output.stderr.is_empty() && std::fs::File::open(path).and_then(read).is_ok()
    };
    Ok(match (output.status.code(), tag("USAGE"), tag("UUID"), tag("PTTYPE")) {
        (Some(NOTHING_FOUND), ..) if is_readable() => Content::Blank,
        (Some(0), Some("filesystem"), Some(uuid), None) => Content::FileSystem {
            uuid: uuid.into(),
            label: tag("LABEL").unwrap_or_default().into(),
        },
        _ => Content::Other,
    })
}

#[cfg(test)]
mod tests {
    use kimg_firstboot::config::user_data::UserData;
    use serde_json::json;

    use super::*;

    fn chosen_by(choice: &str) -> DiskChoice {
        let text = format!("#cloud-config\ninstall: {{{choice}}}");
        UserData::parse(text.as_bytes()).unwrap().cloud_config.install.unwrap().disk
    }

    #[test]
    fn disks_fit_by_serial_number_wwn_or_size() {
        let device = Device(json!({
            "type": "disk", "serial": "S1 ", "wwn": "0x5000c5", "size": 100u64 << 30, "rm": false,
        }));
        for choice in ["serial: S1", "wwn: naa.5000C5", "size: 100G", "size: 107 GB", "size: 1GB.."]
        {
            assert!(device.fits(&chosen_by(choice)), "{choice}");
        }
        for choice in ["serial: S", "wwn: '0x5000'", "size: 100GB", "size: ..99GiB", "path: /none"]
        {
            assert!(!device.fits(&chosen_by(choice)), "{choice}");
        }
    }
}
