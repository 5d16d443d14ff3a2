//! An ISO that is also a disk. It is the raw disk, with ISO 9660's few structures in the gap before
//! the ESP: they name the partitions as files, and El Torito points a drive's firmware at the ESP.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use kimg_firstboot::layout::{ISO_DESCRIPTOR, ISO_SIGNATURE};

use super::disk::Disk;

const SECTOR: u64 = 2048;
const PRIMARY: u32 = (ISO_DESCRIPTOR / SECTOR) as u32;
const CATALOG: u32 = PRIMARY + 3;
const LITTLE_PATHS: u32 = PRIMARY + 4;
const BIG_PATHS: u32 = PRIMARY + 5;
const ROOT: u32 = PRIMARY + 6;

pub fn write(disk: &Disk, mut out: &File) -> Result<()> {
    out.set_len(disk.size())?;
    for extent in disk.written() {
        out.seek(SeekFrom::Start(extent.start))?;
        disk.copy(extent, &mut out)?;
    }
    let paths = |root: [u8; 4], parent: [u8; 2]| [&[1, 0], &root[..], &parent, &[0, 0]].concat();
    let listing = [
        root_record(b"\0"),
        root_record(b"\x01"),
        file_record(b"ESP.IMG;1", &disk.esp)?,
        file_record(b"ROOT.IMG;1", &disk.slot)?,
    ];
    let sectors = [
        primary_descriptor((disk.size() / SECTOR).try_into()?),
        boot_descriptor(),
        b"\xffCD001\x01".to_vec(),
        catalog((disk.esp.start / SECTOR).try_into()?),
        paths(ROOT.to_le_bytes(), 1u16.to_le_bytes()),
        paths(ROOT.to_be_bytes(), 1u16.to_be_bytes()),
        listing.concat(),
    ];
    for (bytes, number) in sectors.iter().zip(u64::from(PRIMARY)..) {
        out.write_all_at(bytes, number * SECTOR)?;
    }
    Ok(())
}

/// Most numbers are stored in both byte orders.
fn long(number: u32) -> Vec<u8> {
    [number.to_le_bytes(), number.to_be_bytes()].concat()
}

fn short(number: u16) -> Vec<u8> {
    [number.to_le_bytes(), number.to_be_bytes()].concat()
}

fn primary_descriptor(sectors: u32) -> Vec<u8> {
    let mut bytes = ISO_SIGNATURE.to_vec();
    bytes.resize(40, b' ');
    bytes.extend(format!("{:32}", "KIMG").bytes());
    bytes.resize(80, 0);
    bytes.extend(long(sectors));
    bytes.resize(120, 0);
    bytes.extend([short(1), short(1), short(SECTOR as u16), long(10)].concat());
    bytes.extend([LITTLE_PATHS.to_le_bytes(), [0; 4], BIG_PATHS.to_be_bytes(), [0; 4]].concat());
    bytes.extend(root_record(b"\0"));
    bytes.resize(813, b' '); // the publisher and the like
    bytes.extend(b"0000000000000000\0".repeat(4)); // four dates, none given
    bytes.push(1);
    bytes
}

fn boot_descriptor() -> Vec<u8> {
    let mut bytes = b"\0CD001\x01EL TORITO SPECIFICATION".to_vec();
    bytes.resize(71, 0);
    bytes.extend(CATALOG.to_le_bytes());
    bytes
}

fn catalog(esp_sector: u32) -> Vec<u8> {
    const FOR_UEFI: u16 = 0xef01;
    const KEY: u16 = 0xaa55;
    let mut bytes = FOR_UEFI.to_le_bytes().to_vec();
    bytes.resize(28, 0);
    bytes.extend([FOR_UEFI.wrapping_add(KEY).wrapping_neg(), KEY].map(u16::to_le_bytes).concat());
    // Bootable, with no emulation. The ESP's length would not fit, and 0 means the rest of the disc.
    bytes.extend([0x88, 0, 0, 0, 0, 0, 0, 0]);
    bytes.extend(esp_sector.to_le_bytes());
    bytes
}

fn root_record(name: &[u8]) -> Vec<u8> {
    const FOLDER: u8 = 2;
    record(name, ROOT, SECTOR as u32, FOLDER)
}

fn file_record(name: &[u8], extent: &Range<u64>) -> Result<Vec<u8>> {
    let len = (extent.end - extent.start).try_into().ok();
    let len = len.context("an ISO's root must be under 4 GiB: use `raw`, or bake fewer images")?;
    Ok(record(name, (extent.start / SECTOR).try_into()?, len, 0))
}

fn record(name: &[u8], sector: u32, len: u32, flags: u8) -> Vec<u8> {
    const FIRST_DAY: [u8; 7] = [70, 1, 1, 0, 0, 0, 0];
    let mut bytes = [&[0, 0][..], &long(sector), &long(len), &FIRST_DAY, &[flags, 0, 0]].concat();
    bytes.extend([&short(1)[..], &[name.len() as u8], name].concat());
    bytes.resize(bytes.len().next_multiple_of(2), 0);
    bytes[0] = bytes.len() as u8;
    bytes
}
