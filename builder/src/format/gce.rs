//! What Compute Engine imports: a gzipped GNU tar whose only member is a sparse `disk.raw`.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;

use super::disk::{Disk, TABLE};
use super::{BUFFER, file_header};

/// GNU tar pads an archive to this.
const RECORD: u64 = 20 * 512;

pub fn write(disk: &Disk, out: &File) -> Result<()> {
    // The disk must be whole GiB, with the table's backup at its very end.
    let size = disk.least_size();
    let tables = tempfile::tempfile()?;
    tables.set_len(size)?;
    disk.write_table(&tables)?;
    let [mut primary, mut backup] = [0; 2].map(|_| vec![0; TABLE as usize]);
    tables.read_exact_at(&mut primary, 0)?;
    tables.read_exact_at(&mut backup, size - TABLE)?;

    let [head, slot, _] = disk.written();
    let extents = [head.clone(), slot.clone(), size - TABLE..size];
    let stored = extents.iter().map(|extent| extent.end - extent.start).sum();
    let mut header = file_header("disk.raw", stored)?;
    header.set_entry_type(tar::EntryType::GNUSparse);
    let gnu = header.as_gnu_mut().expect("it was made so");
    gnu.set_real_size(size);
    for (entry, extent) in gnu.sparse.iter_mut().zip(extents) {
        entry.set_offset(extent.start);
        entry.set_length(extent.end - extent.start);
    }
    header.set_cksum();

    // The root and the kernel are compressed already.
    let mut out = GzEncoder::new(BufWriter::with_capacity(BUFFER, out), Compression::none());
    out.write_all(header.as_bytes())?;
    out.write_all(&primary)?;
    disk.copy(TABLE..head.end, &mut out)?;
    disk.copy(slot, &mut out)?;
    out.write_all(&backup)?;
    let len = 512 + stored;
    out.write_all(&vec![0; ((len + 1024).next_multiple_of(RECORD) - len) as usize])?;
    Ok(out.finish()?.flush()?)
}
