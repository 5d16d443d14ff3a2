//! What a machine runs from before it has a disk of its own: an ISO, or a netboot's image in memory.

use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::{Context, Result};
use fs_err::File;
use nix::errno::Errno;
use nix::libc::ioctl;

use super::disk::Disk;

/// Leads to its device, for as long as the machine runs from one.
const LINK: &str = "/run/kimg/medium";

pub struct Medium {
    /// Its table is that of a fresh image.
    pub disk: Disk,
    /// Where the root is. A netboot's image lacks the ESP's unused end, so this is before its place.
    pub slot: Range<u64>,
}

impl Medium {
    pub fn is_in_use() -> bool {
        Path::new(LINK).exists()
    }

    pub fn current() -> Result<Self> {
        Self::open(&fs_err::read_link(LINK)?.display().to_string())
    }

    /// Makes `device` the one that this machine runs from.
    pub fn adopt(device: &str) -> Result<Self> {
        fs_err::create_dir_all("/run/kimg")?;
        fs_err::os::unix::fs::symlink(device, LINK)?;
        Self::open(device)
    }

    fn open(device: &str) -> Result<Self> {
        let disk = Disk::open(device.into())?;
        let place = &disk.table.slots().next().context("the image has no root")?.bytes;
        let (size, len) = (File::open(device)?.seek(SeekFrom::End(0))?, place.end - place.start);
        let start = place.start.min(size.checked_sub(len).context("the image is cut short")?);
        Ok(Self { disk, slot: start..start + len })
    }
}

/// A read-only block device for the file at `path`, from `offset` on.
#[allow(unsafe_code)]
pub fn loop_device(path: &str, offset: u64) -> Result<String> {
    const LOOP_CTL_GET_FREE: u64 = 0x4c82;
    const LOOP_CONFIGURE: u64 = 0x4c0a;
    let hint = "`initrd_modules` in the recipe needs `loop`";
    let (file, control) = (File::open(path)?, File::open("/dev/loop-control").context(hint)?);
    // SAFETY: this request takes no argument.
    let number = Errno::result(unsafe { ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE as _) })?;
    let device = format!("/dev/loop{number}");

    // linux/loop.h's `struct loop_config`, in words: the file comes first, and the offset fifth.
    let mut config = [0u64; 38];
    (config[0], config[4]) = (file.as_raw_fd().try_into()?, offset);
    let opened = File::open(&device)?;
    // SAFETY: the kernel reads 304 bytes, which is all of `config`.
    Errno::result(unsafe { ioctl(opened.as_raw_fd(), LOOP_CONFIGURE as _, config.as_ptr()) })
        .with_context(|| format!("cannot set up {device}"))?;
    Ok(device)
}
