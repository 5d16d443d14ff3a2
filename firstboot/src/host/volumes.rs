//! Data disks: found, formatted if blank, and mounted.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use kimg_firstboot::config::Version;
use kimg_firstboot::config::cloud::{DiskChoice, FileSystem, NodePath, Volume};
use kimg_firstboot::sha256;
use serde::{Deserialize, Serialize};

use super::disks::{self, Content, Device, probe};
use super::mounts;
use crate::step::{Poll, Step};
use crate::system::{self, PRIVATE};

const RECORD: &str = "/var/lib/kimg/volumes.json";

/// What each folder has had.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    version: Version<1>,
    volumes: BTreeMap<String, Known>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Known {
    /// Of the file system.
    uuid: String,
    /// How its disk was described.
    disk: String,
}

#[derive(Clone, Debug, PartialEq)]
struct Disk {
    path: String,
    /// Whether it is what the volume's description says.
    fits: bool,
    content: Content,
}

pub fn mount_all(step: &Step, volumes: &[Volume]) -> Result<()> {
    let mut record: Record = system::load(RECORD)?.unwrap_or_default();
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
    let known = record.volumes.get(folder);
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
    record.volumes.insert(folder.into(), Known { uuid, disk: volume.disk.to_string() });
    system::write_durably(RECORD, serde_json::to_vec_pretty(record)?, PRIVATE)?;
    let options = volume.options.as_deref().unwrap_or("defaults");
    mounts::attach(&volume.mount, &["--options", options, &disk.path])
}

/// By this a volume is found again after the node's own state is lost. XFS allows 12 characters.
fn label_of(folder: &NodePath) -> String {
    format!("kimg{}", hex::encode(&sha256(folder.as_str())[..4]))
}

/// `known` is what the volume had on an earlier boot.
fn choose(volume: &Volume, known: Option<&Known>, disks: &[Disk]) -> Result<Poll<Disk>> {
    let (folder, wanted) = (volume.mount.as_str(), &volume.disk);
    let holds = |disk: &Disk, test: &dyn Fn(&str, &str) -> bool| matches!(&disk.content, Content::FileSystem { uuid, label } if test(uuid, label));
    let ready =
        |disk: Option<&Disk>, awaited| disk.cloned().map_or(Poll::Pending(awaited), Poll::Ready);
    // Paths swap between boots and sizes are shared, so neither may lead to a second disk.
    if let (Some(Known { uuid: known, .. }), DiskChoice::Path(_) | DiskChoice::Size(..)) =
        (known, wanted)
    {
        let same = disks.iter().find(|disk| holds(disk, &|uuid, _| uuid == known));
        return Ok(ready(
            same,
            format!("the disk that {folder} was on (UUID {known}; see {RECORD})"),
        ));
    }
    let fitting: Vec<_> = disks.iter().filter(|disk| disk.fits).collect();
    let own_label = label_of(&volume.mount);
    let own = fitting.iter().copied().find(|disk| holds(disk, &|_, label| label == own_label));
    let is_same_disk = known.is_some_and(|it| it.disk == wanted.to_string());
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
        // A file system whose first blocks are damaged looks blank, and can be repaired.
        (_, [disk]) if disk.content == Content::Blank && is_same_disk => bail!(
            "{wanted} had a file system and now shows none, and was left alone: repair it, or to \
             start afresh delete the entry for {folder} from {RECORD}"
        ),
        (_, [disk]) => Some(*disk),
        _ => bail!("{wanted} is there {} times: choose one by its `path`", fitting.len()),
    };
    Ok(ready(chosen, format!("{wanted}, for {folder}")))
}

fn free_disks(volume: &Volume, all: &[Volume]) -> Result<Vec<Disk>> {
    let describe = |device: Device| {
        let is_named = |other: &Volume| !is_by_size(other) && device.fits(&other.disk);
        let fits = device.fits(&volume.disk) && !(is_by_size(volume) && all.iter().any(is_named));
        Ok(Disk { path: device.path().into(), fits, content: probe(device.path())? })
    };
    disks::list()?.into_iter().map(describe).collect()
}

fn is_by_size(volume: &Volume) -> bool {
    matches!(volume.disk, DiskChoice::Size(..))
}

#[cfg(test)]
mod tests {
    use kimg_firstboot::config::user_data::UserData;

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
        let disk = volume("serial: s").disk.to_string();
        let known = known.map(|uuid| Known { uuid: uuid.into(), disk });
        Ok(match choose(&volume(choice), known.as_ref(), &disks)? {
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
        assert!(chosen("serial: s", Some("a"), &[&blank]).is_err());
        assert_eq!(index("serial: replacement", Some("a"), &[&blank]).unwrap(), "0");
        assert_eq!(index("serial: s", None, &[&foreign]).unwrap(), "0");
        assert!(chosen("serial: s", None, &[&other]).is_err());
        assert!(chosen("serial: s", None, &[&blank, &blank]).is_err());
    }
}
