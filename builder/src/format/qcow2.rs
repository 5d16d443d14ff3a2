//! Writes a disk as qcow2, version 3, in one pass. The tables follow the data.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;

use anyhow::Result;
use flate2::{Compress, Compression, FlushCompress, Status};
use rayon::prelude::*;

use super::BUFFER;
use super::disk::Disk;

const CLUSTER_BITS: u32 = 16;
const CLUSTER: u64 = 1 << CLUSTER_BITS;
const ENTRIES: u64 = CLUSTER / 8;
const COUNTS: u64 = CLUSTER / 2;
const BATCH: usize = 256;

const SOLE_USE: u64 = 1 << 63;
const COMPRESSED: u64 = 1 << 62;
const SECTORS_SHIFT: u32 = 62 - (CLUSTER_BITS - 8);

enum Cluster {
    Zero,
    Plain(Vec<u8>),
    Deflated(Vec<u8>),
}

impl Cluster {
    /// Most of a disk is compressed already. What is not, such as tables and padding, has zeros.
    fn of(bytes: Vec<u8>) -> Result<Self> {
        let zero_words = bytes.as_chunks::<4>().0.iter().filter(|word| **word == [0; 4]).count();
        if zero_words == bytes.len() / 4 {
            return Ok(Self::Zero);
        }
        if zero_words < bytes.len() / 4 / 8 {
            return Ok(Self::Plain(bytes));
        }
        // QEMU reads with a window of 4 KiB.
        let mut deflate = Compress::new_with_window_bits(Compression::fast(), false, 12);
        let mut packed = vec![0; bytes.len() - 512];
        if deflate.compress(&bytes, &mut packed, FlushCompress::Finish)? != Status::StreamEnd {
            return Ok(Self::Plain(bytes));
        }
        packed.truncate(deflate.total_out() as usize);
        Ok(Self::Deflated(packed))
    }
}

struct Writer<'a> {
    out: BufWriter<&'a File>,
    end: u64,
    /// How many users each cluster of the file has.
    counts: Vec<u16>,
}

impl Writer<'_> {
    /// Returns where the bytes start.
    fn append(&mut self, bytes: &[u8]) -> Result<u64> {
        let start = self.end;
        self.end += bytes.len() as u64;
        self.counts.resize(self.end.div_ceil(CLUSTER) as usize, 0);
        self.counts[(start / CLUSTER) as usize..].iter_mut().for_each(|count| *count += 1);
        self.out.write_all(bytes)?;
        Ok(start)
    }

    fn align(&mut self) -> Result<()> {
        let padding = vec![0; (self.end.next_multiple_of(CLUSTER) - self.end) as usize];
        self.end += padding.len() as u64;
        Ok(self.out.write_all(&padding)?)
    }

    fn table(&mut self, entries: &[u64]) -> Result<u64> {
        let start = self.append(&Vec::from_iter(entries.iter().flat_map(|it| it.to_be_bytes())))?;
        self.align().map(|()| start)
    }

    /// Returns where their table starts, and its length in clusters.
    fn finish_with_counts(mut self) -> Result<(u64, u64)> {
        // The counts count their own clusters too.
        let (before, mut blocks) = (self.end / CLUSTER, 0u64);
        while blocks * COUNTS < before + blocks + blocks.div_ceil(ENTRIES) {
            blocks += 1;
        }
        let table_len = blocks.div_ceil(ENTRIES);
        let mut counts = self.counts.clone();
        counts.resize((before + blocks + table_len) as usize, 1);
        self.append(&Vec::from_iter(counts.iter().flat_map(|count| count.to_be_bytes())))?;
        self.align()?;
        let table =
            self.table(&Vec::from_iter((before..before + blocks).map(|it| it * CLUSTER)))?;
        self.out.flush()?;
        Ok((table, table_len))
    }
}

pub fn write(disk: &Disk, file: &File) -> Result<()> {
    let mut writer = Writer { out: BufWriter::with_capacity(BUFFER, file), end: 0, counts: vec![] };
    writer.table(&[0])?;

    let written =
        disk.written().into_iter().flat_map(|it| it.start / CLUSTER..it.end.div_ceil(CLUSTER));
    let numbers = Vec::from_iter(BTreeSet::from_iter(written));
    let mut tables = BTreeMap::<u64, Vec<u64>>::new();
    for batch in numbers.chunks(BATCH) {
        let read = |&number: &u64| {
            Ok((number, Cluster::of(disk.read(number * CLUSTER..(number + 1) * CLUSTER)?)?))
        };
        let mut clusters = batch.par_iter().map(read).collect::<Result<Vec<_>>>()?;
        // Only plain ones must be aligned.
        clusters.sort_by_key(|(_, cluster)| matches!(cluster, Cluster::Deflated(_)));
        for (number, cluster) in clusters {
            let entry = match cluster {
                Cluster::Zero => continue,
                Cluster::Plain(bytes) => SOLE_USE | writer.append(&bytes)?,
                Cluster::Deflated(bytes) => {
                    let start = writer.append(&bytes)?;
                    let more_sectors = (writer.end - 1) / 512 - start / 512;
                    COMPRESSED | more_sectors << SECTORS_SHIFT | start
                }
            };
            let table = tables.entry(number / ENTRIES).or_insert_with(|| vec![0; ENTRIES as usize]);
            table[(number % ENTRIES) as usize] = entry;
        }
        writer.align()?;
    }

    let size = disk.least_size();
    let mut top = vec![0; size.div_ceil(CLUSTER * ENTRIES) as usize];
    for (index, table) in tables {
        top[index as usize] = SOLE_USE | writer.table(&table)?;
    }
    let top_start = writer.table(&top)?;
    let (counts_start, counts_len) = writer.finish_with_counts()?;

    let mut header = b"QFI\xfb\0\0\0\x03".to_vec();
    header.resize(20, 0); // no backing file
    header.extend(CLUSTER_BITS.to_be_bytes());
    header.extend([size, top.len() as u64, top_start, counts_start].map(u64::to_be_bytes).concat());
    header.extend((counts_len as u32).to_be_bytes());
    header.resize(96, 0); // no snapshots, and no optional features
    header.extend([u16::BITS.ilog2(), 104].map(u32::to_be_bytes).concat());
    Ok(file.write_all_at(&header, 0)?)
}
