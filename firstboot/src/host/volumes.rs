//! Data disks: found, formatted if blank, and mounted.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use kimg_firstboot::config::Version;
use kimg_firstboot::config::cloud::{DiskChoice, FileSystem, NodePath, Volume};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{digest, mounts};
use crate::step::{Poll, Step};
use crate::system::{self, PRIVATE};

const RECORD: &str = "/var/lib/kimg/volumes.json";

/// The UUID of the file system that each folder has had.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    version: Version<1>,
    volumes: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
struct Disk {
    path: String,
    /// Whether it is what the volume's description says.
    fits: bool,
    content: Content,
}

#[derive(Clone, Debug, PartialEq)]
enum Content {
    Blank,
    FileSystem {
        uuid: String,
        label: String,
    },
    /// Partitions, or part of an array, a volume group and so on.
    Other,
}

pub fn mount_all(step: &Step, volumes: &[Volume]) -> Result<()> {
    let record = system::read_if_present(RECORD)?.map(|json| serde_json::from_slice(&json));
    let mut record: Record = record.transpose().context(RECORD)?.unwrap_or_default();
    for volume in volumes.iter().filter(|volume| !mounts::is_mounted(&volume.mount)) {
        let folder = volume.mount.as_str();
        mount(step, volume, volumes, &mut record)
            .with_context(|| format!("the volume {folder}"))?;
    }
    Ok(())
}

fn mount(step: &Step, volume: &Volume, all: &[Volume], record: &mut Record) -> Result<()> {
    let folder = volume.mount.as_str();
    mounts::make_mount_point(&volume.mount)?;
    let known = record.volumes.get(folder).map(String::as_str);
    let mut disk = step.wait(|| choose(volume, known, &free_disks(volume, all)?))?;
    if disk.content == Content::Blank {
        step.note(&format!("formatting {}, which is blank, for {folder}", disk.path));
        let program = match volume.filesystem {
            FileSystem::Ext4 => "mkfs.ext4",
            FileSystem::Xfs => "mkfs.xfs",
        };
        system::run(program, &["-q", "-L", &label_of(&volume.mount), &disk.path])?;
        disk.content = probe(&disk.path)?;
    }
    let Content::FileSystem { uuid, .. } = disk.content else { bail!("it has no file system") };
    record.volumes.insert(folder.into(), uuid);
    system::write_durably(RECORD, serde_json::to_vec_pretty(record)?, PRIVATE)?;
    let options = volume.options.as_deref().unwrap_or("defaults");
    mounts::attach(&volume.mount, &["--options", options, &disk.path])
}

/// By this a volume is found again after the node's own state is lost. XFS allows 12 characters.
fn label_of(folder: &NodePath) -> String {
    format!("kimg{}", hex::encode(&digest(folder.as_str())[..4]))
}

/// `known` is the UUID that the volume had on an earlier boot.
fn choose(volume: &Volume, known: Option<&str>, disks: &[Disk]) -> Result<Poll<Disk>> {
    let (folder, wanted) = (volume.mount.as_str(), &volume.disk);
    let holds = |disk: &Disk, test: &dyn Fn(&str, &str) -> bool| matches!(&disk.content, Content::FileSystem { uuid, label } if test(uuid, label));
    let ready =
        |disk: Option<&Disk>, awaited| disk.cloned().map_or(Poll::Pending(awaited), Poll::Ready);
    // Paths swap between boots and sizes are shared, so neither may lead to a second disk.
    if let (Some(known), DiskChoice::Path(_) | DiskChoice::Size(..)) = (known, wanted) {
        let same = disks.iter().find(|disk| holds(disk, &|uuid, _| uuid == known));
        return Ok(ready(
            same,
            format!("the disk that {folder} was on (UUID {known}; see {RECORD})"),
        ));
    }
    let fitting: Vec<_> = disks.iter().filter(|disk| disk.fits).collect();
    let own_label = label_of(&volume.mount);
    let own = fitting.iter().copied().find(|disk| holds(disk, &|_, label| label == own_label));
    let chosen = match (wanted, &fitting[..]) {
        (DiskChoice::Size(..), _) => {
            own.or(fitting.iter().copied().find(|disk| disk.content == Content::Blank))
        }
        (_, []) => None,
        (_, [disk]) if disk.content == Content::Other => {
            bail!(
                "{wanted} holds partitions or other data, and was left alone: wipe it, or choose another"
            )
        }
        (_, [disk]) => Some(*disk),
        _ => bail!("{wanted} is there {} times: choose one by its `path`", fitting.len()),
    };
    Ok(ready(chosen, format!("{wanted}, for {folder}")))
}

/// The disks that are not mounted, in the order of their paths.
fn free_disks(volume: &Volume, all: &[Volume]) -> Result<Vec<Disk>> {
    let columns = "--output=PATH,TYPE,SIZE,SERIAL,WWN,RO,RM,MOUNTPOINT";
    let listing = system::run("lsblk", &["--json", "--list", "--bytes", "--sort=PATH", columns])?;
    let listing: Value = serde_json::from_str(&listing)?;
    let mut disks = Vec::new();
    for device in listing["blockdevices"].as_array().into_iter().flatten() {
        let path = device["path"].as_str().unwrap_or_default();
        let is_free =
            device["mountpoint"].is_null() && device["ro"] == false && device["size"] != 0;
        // A container sees its host's disks listed, but has no files for them.
        if is_free && Path::new(path).exists() {
            let is_named = |other: &Volume| !is_by_size(other) && fits(&other.disk, device);
            let fits =
                fits(&volume.disk, device) && !(is_by_size(volume) && all.iter().any(is_named));
            disks.push(Disk { path: path.into(), fits, content: probe(path)? });
        }
    }
    Ok(disks)
}

fn is_by_size(volume: &Volume) -> bool {
    matches!(volume.disk, DiskChoice::Size(..))
}

fn fits(wanted: &DiskChoice, device: &Value) -> bool {
    let text = |column: &str| device[column].as_str().unwrap_or_default().trim();
    let is_disk = text("type") == "disk";
    match wanted {
        DiskChoice::Path(path) => {
            let real = |path| std::fs::canonicalize(path).ok();
            real(path.as_str()).is_some_and(|path| Some(path) == real(text("path")))
        }
        DiskChoice::Serial(serial) => is_disk && !serial.is_empty() && text("serial") == &**serial,
        DiskChoice::Wwn(wwn) => {
            is_disk && !wwn.is_empty() && DiskChoice::wwn(text("wwn")) == *wanted
        }
        DiskChoice::Size(least, most) => {
            let is_sized =
                device["size"].as_u64().is_some_and(|size| (*least..=*most).contains(&size));
            is_disk && is_sized && device["rm"] == false
        }
    }
}

/// Blank means that blkid knows no signature on it. Zeros cannot be asked for, since a new
/// encrypted cloud disk reads as noise.
fn probe(path: &str) -> Result<Content> {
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

    fn volume(choice: &str) -> Volume {
        let text = format!("#cloud-config\nvolumes: [{{mount: /srv, {choice}}}]");
        UserData::parse(text.as_bytes()).unwrap().cloud_config.volumes.remove(0)
    }

    /// The index of the disk that is chosen.
    fn chosen(choice: &str, known: Option<&str>, contents: &[&Content]) -> Result<Option<String>> {
        let disk = |(index, content): (usize, &&Content)| Disk {
            path: index.to_string(),
            fits: true,
            content: (*content).clone(),
        };
        let disks: Vec<_> = contents.iter().enumerate().map(disk).collect();
        Ok(match choose(&volume(choice), known, &disks)? {
            Poll::Ready(disk) => Some(disk.path),
            Poll::Pending(_) => None,
        })
    }

    #[test]
    fn no_choice_takes_anothers_data_or_puts_a_blank_disk_in_the_place_of_a_late_one() {
        let own =
            Content::FileSystem { uuid: "a".into(), label: label_of(&volume("size: 1G").mount) };
        let foreign = Content::FileSystem { uuid: "b".into(), label: "photos".into() };
        let (blank, other) = (Content::Blank, Content::Other);
        let index = |choice, known, contents: &[_]| chosen(choice, known, contents).unwrap();

        assert_eq!(index("size: 1G", None, &[&foreign, &other, &blank]).unwrap(), "2");
        assert_eq!(index("size: 1G", None, &[&blank, &own]).unwrap(), "1");
        assert_eq!(index("size: 1G", None, &[&foreign, &other]), None);
        assert_eq!(index("size: 1G", Some("a"), &[&blank]), None);
        assert_eq!(index("path: /dev/sdb", Some("a"), &[&blank, &own]).unwrap(), "1");
        assert_eq!(index("serial: s", Some("a"), &[&blank]).unwrap(), "0");
        assert_eq!(index("serial: s", None, &[&foreign]).unwrap(), "0");
        assert!(chosen("serial: s", None, &[&other]).is_err());
        assert!(chosen("serial: s", None, &[&blank, &blank]).is_err());
    }

    #[test]
    fn disks_fit_by_serial_number_wwn_or_size() {
        let device = json!({
            "type": "disk", "serial": "S1 ", "wwn": "0x5000c5", "size": 100u64 << 30, "rm": false,
        });
        for choice in ["serial: S1", "wwn: naa.5000C5", "size: 100G", "size: 107 GB", "size: 1GB.."]
        {
            assert!(fits(&volume(choice).disk, &device), "{choice}");
        }
        for choice in ["serial: S", "wwn: '0x5000'", "size: 100GB", "size: ..99GiB", "path: /none"]
        {
            assert!(!fits(&volume(choice).disk, &device), "{choice}");
        }
    }
}
