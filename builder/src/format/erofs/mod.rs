//! Writes a tree as EROFS, in one sequential pass.
//!
//! The image is the superblock, the files' blocks, the folders' blocks, then the inodes. Files
//! arrive compressed, so their blocks are only copied, and equal contents are stored once.

mod folder;
mod inode;

use std::collections::HashMap;
use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result};
use uuid::Uuid;

use self::inode::{Record, Storage};
use crate::content::{CHUNK, Content};
use crate::path::ImagePath;
use crate::tree::{EPOCH, Kind, Tree};

const BLOCK: usize = kimg_firstboot::layout::BLOCK as usize;
/// Inodes are numbered by their offset, in units of this.
const SLOT: usize = 32;

/// Where everything goes. Planning reads no file's contents.
pub struct Erofs<'a> {
    records: Vec<Record<'a>>,
    /// Each with the number of bytes that lie in blocks.
    contents: Vec<(&'a Content, u64)>,
    inodes_block: u32,
    blocks: u32,
    uuid: Uuid,
}

impl<'a> Erofs<'a> {
    pub fn plan(tree: &'a Tree) -> Result<Self> {
        let mut records = records(tree)?;
        let mut next_block = 1;
        let mut allocate = |blocks: u64| {
            let first = u32::try_from(next_block).context("the root is over 16 TiB");
            next_block += blocks;
            first
        };

        let (mut contents, mut first_blocks) = (Vec::new(), HashMap::new());
        for record in &mut records {
            if let Kind::File(content) = &record.inode.kind {
                let key = (content.digest(), record.size_in_blocks());
                record.first_block = match first_blocks.get(&key) {
                    Some(&first) => first,
                    None => {
                        contents.push((content, key.1));
                        *first_blocks.entry(key).insert_entry(allocate(record.blocks())?).get()
                    }
                };
            }
        }
        for record in records.iter_mut().filter(|it| !matches!(it.inode.kind, Kind::File(_))) {
            record.first_block = allocate(record.blocks())?;
        }

        // Inode 0 would look like an unused entry to readdir.
        let mut offset = 2 * SLOT;
        for record in &mut records {
            if offset % BLOCK + record.unbroken_len() > BLOCK {
                offset = offset.next_multiple_of(BLOCK);
            }
            record.number = (offset / SLOT) as u64;
            offset = (offset + record.len()).next_multiple_of(SLOT);
        }
        let inodes_block = allocate(offset.div_ceil(BLOCK) as u64)?;
        let uuid = tree.digest().uuid("root");
        Ok(Self { records, contents, inodes_block, blocks: allocate(0)?, uuid })
    }

    pub fn blocks(&self) -> u64 {
        self.blocks.into()
    }

    pub fn write(&self, out: &mut impl Write) -> Result<()> {
        write_padded(out, &self.superblock())?;
        for &(content, in_blocks) in &self.contents {
            for (chunk, start) in content.chunks().iter().zip((0..in_blocks).step_by(CHUNK)) {
                let bytes = content.stored_bytes(chunk)?;
                if chunk.is_compressed {
                    // The kernel finds a frame's start by skipping zeros.
                    out.write_all(padding(bytes.len()))?;
                    out.write_all(&bytes)?;
                } else {
                    write_padded(out, &bytes[..bytes.len().min((in_blocks - start) as usize)])?;
                }
            }
        }
        for record in &self.records {
            if let Some(bytes) = record.own_bytes(&self.records) {
                write_padded(out, &bytes[..record.size_in_blocks() as usize])?;
            }
        }
        let mut offset = 0;
        for (record, serial) in self.records.iter().zip(1..) {
            let (start, bytes) =
                (record.number as usize * SLOT, record.encode(serial, &self.records)?);
            out.write_all(&ZEROS[..start - offset])?;
            out.write_all(&bytes)?;
            offset = start + bytes.len();
        }
        Ok(out.write_all(padding(offset))?)
    }

    fn superblock(&self) -> Vec<u8> {
        const MAGIC: u32 = 0xe0f5_e1e2;
        const ZERO_PADDING: u32 = 1;
        const BIG_CLUSTERS: u32 = 2;
        let mut block = vec![0; 1024];
        block.extend(MAGIC.to_le_bytes());
        block.extend([0; 8]); // no checksum, since dm-verity covers it; no optional features
        block.extend([BLOCK.ilog2() as u8, 0]);
        block.extend((self.records[0].number as u16).to_le_bytes());
        block.extend((self.records.len() as u64).to_le_bytes());
        block.extend(EPOCH.to_le_bytes());
        block.extend([0, self.blocks, self.inodes_block, 0].map(u32::to_le_bytes).concat());
        block.extend(self.uuid.as_bytes());
        block.extend([0; 16]); // label
        block.extend((ZERO_PADDING | BIG_CLUSTERS).to_le_bytes());
        block.extend((1u16 << inode::ZSTD).to_le_bytes());
        block.resize(1024 + 128, 0);
        // zstd's settings: their length, a format, and the window as a power of two over 1 KiB.
        block.extend([6, 0, 0, (CHUNK / 1024).ilog2() as u8, 0, 0, 0, 0]);
        block
    }
}

/// One for each inode, the root's first.
fn records(tree: &Tree) -> Result<Vec<Record<'_>>> {
    let mut records: Vec<Record> = Vec::new();
    let (mut by_inode, mut folders) = (HashMap::new(), HashMap::<&str, usize>::new());
    for (path, node) in tree.iter() {
        let index = *by_inode.entry(Arc::as_ptr(&node.inode)).or_insert(records.len());
        if index == records.len() {
            records.push(Record::new(&node.inode).with_context(|| path.to_string())?);
        }
        let parent = ImagePath::ancestors(path).next().map_or(index, |parent| folders[parent]);
        let mut link = |folder: usize, name, target: usize| {
            records[folder].entries.push((name, target));
            records[target].links += 1;
        };
        if !path.is_root() {
            link(parent, path.name(), index);
        }
        if node.is_folder() {
            folders.insert(path, index);
            link(index, ".", index);
            link(index, "..", parent);
        }
    }
    for record in &mut records {
        record.entries.sort_unstable();
        record.storage = Storage::choose(record);
    }
    Ok(records)
}

static ZEROS: [u8; BLOCK] = [0; BLOCK];

fn padding(len: usize) -> &'static [u8] {
    &ZEROS[..len.next_multiple_of(BLOCK) - len]
}

fn write_padded(out: &mut impl Write, bytes: &[u8]) -> std::io::Result<()> {
    out.write_all(bytes)?;
    out.write_all(padding(bytes.len()))
}
