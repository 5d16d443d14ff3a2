//! The state partition: formatted once, then checked, mounted and grown at every boot.

use std::process::Command;

use anyhow::{Context, Result, bail};
use fs_err::os::unix::fs::FileExt;
use kimg_firstboot::config::Version;
use kimg_firstboot::layout::STATE;
use nix::mount::MsFlags;
use uuid::Uuid;

use super::disk::Disk;
use super::mount;
use super::table::Partition;
use crate::step::Step;
use crate::system::{self, PRIVATE, PUBLIC};

/// A file that is made with the file system. It holds the version of the layout within.
pub const MARKER: &str = "kimg-state-version";
type Layout = Version<1>;

/// What a new file system starts with.
const CONTENT: &str = "/run/kimg/new-state";

const REPAIR: &str = "It was not formatted. Repair it with e2fsck from another machine, or write \
                      the image to the disk again to start afresh";

#[derive(Clone, Copy, Debug)]
struct Superblock {
    id: Uuid,
    size: u64,
    was_mounted: bool,
}

impl Superblock {
    fn read(device: &str) -> Result<Option<Self>> {
        let mut bytes = [0; 1024];
        fs_err::File::open(device)?.read_exact_at(&mut bytes, 1024)?;
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        let blocks = u64::from(word(0x150)) << 32 | u64::from(word(0x04));
        Ok((bytes[0x38..0x3a] == [0x53, 0xef]).then(|| Self {
            id: Uuid::from_bytes(std::array::from_fn(|i| bytes[0x68 + i])),
            size: blocks.saturating_mul(1024u64.wrapping_shl(word(0x18))),
            was_mounted: word(0x2c) != 0,
        }))
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Treatment {
    Format,
    Check,
    Damaged,
    Foreign,
}

/// The file system takes its partition's id, which tells it from one that lay there before.
fn treatment(partition: &Partition, found: Option<Superblock>) -> Treatment {
    match found {
        Some(own) if own.id == partition.id && own.was_mounted => Treatment::Check,
        _ if partition.unformatted => Treatment::Format,
        Some(own) if own.id == partition.id => Treatment::Check,
        Some(_) => Treatment::Foreign,
        None => Treatment::Damaged,
    }
}

pub fn mount_partition(step: &Step, disk: &mut Disk) -> Result<()> {
    let partition = disk.table.state().context("the disk has no state partition")?.clone();
    let device = disk.partition_device(partition.number);
    let found = Superblock::read(&device)?;
    let treatment = treatment(&partition, found);
    match treatment {
        Treatment::Format => {
            step.note(&format!("formatting the new partition {device}"));
            format(partition.id, &[&device])?;
        }
        Treatment::Check => check(step, &device)?,
        Treatment::Damaged => bail!("{device} is damaged: it has no ext4 superblock. {REPAIR}"),
        Treatment::Foreign => bail!("{device} does not hold this node's file system. {REPAIR}"),
    }
    if partition.unformatted {
        disk.mark_formatted()?;
    }
    mount("ext4", &device, STATE, MsFlags::MS_NOATIME, "errors=remount-ro")?;
    let marker = system::read_if_present(format!("{STATE}/{MARKER}"))?;
    let marker = marker.with_context(|| format!("{device} has lost its {MARKER}. {REPAIR}"))?;
    serde_json::from_slice::<Layout>(&marker).with_context(|| format!("the state on {device}"))?;

    let room = partition.bytes.end - partition.bytes.start;
    if treatment == Treatment::Check && found.is_some_and(|found| found.size < room) {
        // A node that cannot grow still works.
        if let Err(error) = system::run("/usr/sbin/resize2fs", &[&device]) {
            step.note(&format!("cannot grow {device}: {error:#}"));
        }
    }
    Ok(())
}

/// For a disk that has no table yet. `file` is a path on the node, with its text.
pub fn format_within(disk: &str, state: &Partition, file: Option<(&str, String)>) -> Result<()> {
    if let Some((path, text)) = file {
        system::write(format!("{CONTENT}{path}"), text, PRIVATE)?;
    }
    let place = format!("offset={},nodiscard", state.bytes.start);
    let size = format!("{}k", (state.bytes.end - state.bytes.start) >> 10);
    format(state.id, &["-E", &place, disk, &size])
}

fn format(id: Uuid, place: &[&str]) -> Result<()> {
    system::write(format!("{CONTENT}/{MARKER}"), serde_json::to_vec(&Layout::default())?, PUBLIC)?;
    let options = ["-q", "-F", "-L", "kimg-state", "-U", &id.to_string(), "-d", CONTENT];
    system::run("/usr/sbin/mkfs.ext4", &[&options, place].concat()).map(drop)
}

/// Makes only the repairs that e2fsck deems safe without a person.
fn check(step: &Step, device: &str) -> Result<()> {
    let output = Command::new("/usr/sbin/e2fsck").args(["-p", device]).output();
    let output = output.context("cannot run e2fsck")?;
    // 1 and 2 mean that errors were corrected.
    if !matches!(output.status.code(), Some(0..=3)) {
        step.log(&String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
        bail!("{device} is damaged. {REPAIR}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::table::tests::used;
    use super::Treatment::*;
    use super::*;

    #[test]
    fn only_a_partition_that_never_held_data_is_formatted() {
        let formatted = used().state().unwrap().clone();
        let new = Partition { unformatted: true, ..formatted.clone() };
        let in_use = Superblock { id: new.id, size: 0, was_mounted: true };
        let never_mounted = Superblock { was_mounted: false, ..in_use };
        let anothers = Superblock { id: Uuid::max(), ..in_use };
        for (found, if_new, if_formatted) in [
            (None, Format, Damaged),
            (Some(anothers), Format, Foreign),
            (Some(never_mounted), Format, Check),
            (Some(in_use), Check, Check),
        ] {
            assert_eq!(treatment(&new, found), if_new, "{found:?}");
            assert_eq!(treatment(&formatted, found), if_formatted, "{found:?}");
        }
    }
}
