//! Puts the image that the machine runs from on a disk, and boots from that.

mod firmware;
mod target;

use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use fs_err::os::unix::fs::OpenOptionsExt;
use fs_err::{File, OpenOptions};
use kimg_firstboot::config::cloud::Install;
use nix::fcntl::OFlag;

use self::target::{Candidate, Decision, Holds};
use crate::boot::disk::{Disk, random_id};
use crate::boot::medium::Medium;
use crate::boot::{self, state};
use crate::host::disks::{self, Content};
use crate::step::{Poll, Step};
use crate::{metadata, system};

pub fn run(step: &Step, install: &Install) -> Result<()> {
    ensure!(
        firmware::is_uefi(),
        "installing needs UEFI, and this machine started from a BIOS. Switch its firmware to UEFI, \
         or leave out `install` to run it from memory"
    );
    let medium = Medium::current()?;
    let disk = step.wait(|| {
        Ok(match target::decide(install, &candidates(install, &medium)?)? {
            Decision::Wait => Poll::Pending(install.disk.to_string()),
            Decision::Boot(disk) => {
                step.note(&format!("{} is installed already, and is left as it is", disk.path));
                Poll::Ready(Disk::open(disk.path.clone())?)
            }
            Decision::Write(disk) => Poll::Ready(write(step, install, &medium, disk)?),
        })
    })?;
    firmware::prefer(disk.table.partitions.first().context("the disk has no ESP")?)?;
    step.note(&format!("rebooting from {}", disk.device));
    system::run("systemctl", &["reboot"]).map(drop)
}

fn candidates(install: &Install, medium: &Medium) -> Result<Vec<Candidate>> {
    // A disk that appears late may be the one that is installed.
    system::run("udevadm", &["settle"])?;
    let mut candidates = Vec::new();
    for device in
        disks::list()?.iter().filter(|it| it.is_whole() && it.path() != medium.disk.device)
    {
        let path = device.path().to_owned();
        let node = || Disk::open(path.clone()).ok().filter(|disk| disk.table.state().is_some());
        let holds = match disks::probe(&path)? {
            Content::Blank => Holds::Nothing,
            _ => node().map_or(Holds::Data, |disk| Holds::Node(disk.table.id)),
        };
        candidates.push(Candidate { fits: device.fits(&install.disk), path, holds });
    }
    Ok(candidates)
}

/// Until its last sector is written, the disk shows no signature and so counts as blank. That is
/// what repairs an install that was cut short.
fn write(step: &Step, install: &Install, medium: &Medium, target: &Candidate) -> Result<Disk> {
    let path = &target.path;
    let sector =
        fs_err::read_to_string(format!("/sys/block/{}/queue/logical_block_size", &path[5..]))?;
    ensure!(sector.trim() == "512", "{path} has sectors of {} bytes, not 512", sector.trim());
    let size = File::open(path)?.seek(SeekFrom::End(0))?;
    let image = &medium.disk.table;
    let mut table = image.laid_out(size, boot::slot_size()?, random_id).context(path.clone())?;
    table.id = target::disk_id(install.wipe.as_deref(), table.id);

    // The kernel refuses this for a disk that is mounted, or is part of a running array.
    let mut options = OpenOptions::new();
    let mut out = options.write(true).custom_flags(OFlag::O_EXCL.bits()).open(path)?;
    step.note(&format!("writing {path}"));
    if target.holds != Holds::Nothing {
        system::run("wipefs", &["--all", "--force", path])?;
    }
    let (esp, slot) = (&table.partitions[0].bytes, &table.partitions[1].bytes);
    let mut copy = |from: Range<u64>, to| {
        let mut source = File::open(&medium.disk.device)?;
        source.seek(SeekFrom::Start(from.start)).and(out.seek(SeekFrom::Start(to)))?;
        let mut source =
            std::io::BufReader::with_capacity(1 << 20, source.take(from.end - from.start));
        std::io::copy(&mut source, &mut out)
    };
    copy(esp.start..medium.slot.start, esp.start)?;
    copy(medium.slot.clone(), slot.start)?;
    out.sync_all()?;
    drop(out);

    let state = table.state().context("no state partition was laid out")?;
    state::format_within(path, state, metadata::setting_for_disk(install.wipe.as_deref()))?;
    Disk::create(path, table.formatted())
}
