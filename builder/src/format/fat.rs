//! Writes a FAT32 volume, once, with each file in consecutive clusters.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};

const SECTOR: u64 = 512;
const RESERVED_SECTORS: u64 = 32;
const ROOT_CLUSTER: u32 = 2;
/// A volume with fewer is FAT16, whatever it says of itself.
const LEAST_CLUSTERS: u64 = 65_525;
const END_OF_CHAIN: u32 = 0x0fff_ffff;
const ENTRY_LEN: usize = 32;

const LABEL: u8 = 0x08;
const LONG_NAME: u8 = 0x0f;
const FOLDER: u8 = 0x10;
const ARCHIVE: u8 = 0x20;

pub struct Volume<'a> {
    /// Up to 11 characters.
    pub label: &'a str,
    pub serial: u32,
    /// In bytes: 34 MiB or more.
    pub size: u64,
    /// Paths like `EFI/BOOT/BOOTX64.EFI`, with their contents.
    pub files: &'a [(&'a str, &'a [u8])],
}

struct Writer<'a> {
    disk: &'a File,
    data_start: u64,
    cluster_len: u64,
    clusters: u64,
    /// Each cluster's successor.
    table: Vec<u32>,
}

impl Volume<'_> {
    /// Writes only what is not zero, so that part of `disk` must be blank. Returns where the
    /// last cluster in use ends.
    pub fn write(&self, disk: &File, start: u64) -> Result<u64> {
        let sectors = self.size / SECTOR;
        let geometry = [8, 4, 2, 1].into_iter().find_map(|per_cluster| {
            let table_sectors =
                ((sectors / per_cluster + 2) * 4).div_ceil(SECTOR).next_multiple_of(8);
            let clusters = sectors.checked_sub(RESERVED_SECTORS + 2 * table_sectors)? / per_cluster;
            (clusters >= LEAST_CLUSTERS).then_some((per_cluster, table_sectors, clusters))
        });
        let (per_cluster, table_sectors, clusters) = geometry.context("too small for FAT32")?;
        let sector = |number: u64| start + number * SECTOR;

        let mut writer = Writer {
            disk,
            data_start: sector(RESERVED_SECTORS + 2 * table_sectors),
            cluster_len: per_cluster * SECTOR,
            clusters,
            table: vec![0x0fff_fff8, END_OF_CHAIN],
        };
        let label = padded(self.label);
        writer.folder(self.files, None, entry(&label, LABEL, 0, 0))?;
        let table: Vec<_> = writer.table.iter().flat_map(|next| next.to_le_bytes()).collect();
        for copy in 0..2 {
            disk.write_all_at(&table, sector(RESERVED_SECTORS + copy * table_sectors))?;
        }

        let mut boot = b"\xeb\x58\x90kimg    ".to_vec();
        boot.extend((SECTOR as u16).to_le_bytes());
        boot.extend([per_cluster as u8, RESERVED_SECTORS as u8, 0, 2, 0, 0, 0, 0, 0xf8, 0, 0]);
        boot.extend([32, 0, 64, 0]); // sectors a track and heads, which nothing uses
        let words = [start / SECTOR, sectors, table_sectors, 0, ROOT_CLUSTER.into()];
        boot.extend(words.iter().flat_map(|word| (*word as u32).to_le_bytes()));
        boot.extend([1, 0, 6, 0]); // the sectors of the summary below, and of the spare copy
        boot.resize(64, 0);
        boot.extend([0x80, 0, 0x29].into_iter().chain(self.serial.to_le_bytes()).chain(label));
        boot.extend(b"FAT32   ");
        boot.resize(510, 0);
        boot.extend(b"\x55\xaaRRaA");
        boot.resize(512 + 484, 0);
        let next_free = writer.table.len() as u32;
        let free = clusters as u32 + ROOT_CLUSTER - next_free;
        boot.extend(
            b"rrAa".iter().copied().chain(free.to_le_bytes()).chain(next_free.to_le_bytes()),
        );
        boot.resize(1022, 0);
        boot.extend(b"\x55\xaa");
        [0, 6].into_iter().try_for_each(|copy| disk.write_all_at(&boot, sector(copy)))?;
        Ok(writer.data_start + u64::from(next_free - ROOT_CLUSTER) * writer.cluster_len)
    }
}

impl Writer<'_> {
    /// Returns the first cluster, which is 0 for nothing.
    fn allocate(&mut self, len: usize) -> Result<u32> {
        let (first, count) =
            (self.table.len() as u32, (len as u64).div_ceil(self.cluster_len) as u32);
        ensure!(u64::from(first + count - ROOT_CLUSTER) <= self.clusters, "the FAT volume is full");
        if count == 0 {
            return Ok(0);
        }
        self.table.extend((first + 1..first + count).chain([END_OF_CHAIN]));
        Ok(first)
    }

    fn fill(&self, cluster: u32, bytes: &[u8]) -> Result<()> {
        let offset = u64::from(cluster.saturating_sub(ROOT_CLUSTER)) * self.cluster_len;
        Ok(self.disk.write_all_at(bytes, self.data_start + offset)?)
    }

    /// Writes the folder that holds `files`, with `listing` as its first entries.
    fn folder(
        &mut self,
        files: &[(&str, &[u8])],
        parent: Option<u32>,
        mut listing: Vec<u8>,
    ) -> Result<u32> {
        let mut children: BTreeMap<&str, Vec<(&str, &[u8])>> = BTreeMap::new();
        for &(path, bytes) in files {
            let (name, rest) = path.split_once('/').unwrap_or((path, ""));
            children.entry(name).or_default().push((rest, bytes));
        }
        let names: Vec<_> =
            children.keys().zip(1..).map(|(name, number)| names(name, number)).collect();
        let len = names.iter().map(|(long, _)| long.len() + ENTRY_LEN).sum::<usize>();
        let own = self.allocate(len + 2 * ENTRY_LEN)?;
        if let Some(parent) = parent {
            listing.extend(entry(&padded("."), FOLDER, own, 0));
            listing.extend(entry(&padded(".."), FOLDER, parent, 0));
        }
        for (held, (long, short)) in children.values().zip(names) {
            listing.extend(long);
            listing.extend(match held[..] {
                [("", bytes)] => {
                    let cluster = self.allocate(bytes.len())?;
                    self.fill(cluster, bytes)?;
                    entry(&short, ARCHIVE, cluster, bytes.len().try_into()?)
                }
                // In `..`, the root goes by 0.
                _ => entry(
                    &short,
                    FOLDER,
                    self.folder(held, Some(parent.map_or(0, |_| own)), Vec::new())?,
                    0,
                ),
            });
        }
        self.fill(own, &listing)?;
        Ok(own)
    }
}

fn padded(text: &str) -> [u8; 11] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(b' '))
}

fn entry(name: &[u8; 11], attributes: u8, cluster: u32, size: u32) -> Vec<u8> {
    const FIRST_DAY: u16 = 0x21;
    let (high, low) = ((cluster >> 16) as u16, cluster as u16);
    let fields = [0, 0, FIRST_DAY, FIRST_DAY, high, 0, FIRST_DAY, low].map(u16::to_le_bytes);
    [&name[..], &[attributes], fields.as_flattened(), &size.to_le_bytes()].concat()
}

/// The entries that spell `name` out, if it needs any, and its short name.
fn names(name: &str, number: usize) -> (Vec<u8>, [u8; 11]) {
    let (stem, extension) = name.rsplit_once('.').unwrap_or((name, ""));
    let short_form = |part: &str, len| -> String {
        part.chars()
            .filter(char::is_ascii_alphanumeric)
            .take(len)
            .collect::<String>()
            .to_uppercase()
    };
    let short_extension = short_form(extension, 3);
    if (short_form(stem, 8).as_str(), short_extension.as_str()) == (stem, extension) {
        return (Vec::new(), padded(&format!("{stem:8}{extension}")));
    }
    let short_stem = format!("{}~{number}", short_form(stem, 4));
    let short = padded(&format!("{short_stem:8}{short_extension}"));
    let checksum = short.iter().fold(0u8, |sum, byte| sum.rotate_right(1).wrapping_add(*byte));

    let mut units: Vec<_> = name.encode_utf16().collect();
    let count = units.len().div_ceil(13);
    units.push(0);
    units.resize(13 * count, 0xffff);
    let long = units.chunks(13).enumerate().rev().flat_map(|(index, units)| {
        let text: Vec<_> = units.iter().flat_map(|unit| unit.to_le_bytes()).collect();
        let order = index as u8 + 1 + if index + 1 == count { 0x40 } else { 0 };
        [&[order], &text[..10], &[LONG_NAME, 0, checksum], &text[10..22], &[0, 0], &text[22..]]
            .concat()
    });
    (long.collect(), short)
}
