//! An inode as EROFS stores it: the inode, its extended attributes, then either the end of its
//! data or the map of its compressed chunks.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};

use super::{BLOCK, folder};
use crate::content::{CHUNK, Content};
use crate::tree::{EPOCH, Inode, Kind};

pub const ZSTD: u8 = 3;

const INODE_LEN: usize = 64;
const MAP_HEADER_LEN: usize = 16;
const MAP_ENTRY_LEN: usize = 8;

pub struct Record<'a> {
    pub inode: &'a Inode,
    xattrs: Vec<u8>,
    /// A folder's names, each with the index of its record.
    pub entries: Vec<(&'a str, usize)>,
    pub links: u32,
    pub storage: Storage,
    pub first_block: u32,
    pub number: u64,
}

#[derive(Clone, Copy)]
pub struct Storage {
    layout: Layout,
    size: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Blocks = 0,
    Compressed = 1,
    /// In blocks, but for the last partial one, which follows the inode.
    InlineTail = 2,
}

impl Storage {
    pub fn choose(record: &Record) -> Self {
        let size = match &record.inode.kind {
            Kind::File(content) if content.chunks().iter().any(|chunk| chunk.is_compressed) => {
                return Self { layout: Layout::Compressed, size: content.size() };
            }
            Kind::File(content) => content.size(),
            Kind::Folder => folder::encode(&record.entries, |_| (0, 0)).len() as u64,
            Kind::Symlink(target) => target.len() as u64,
            _ => 0,
        };
        let tail = size as usize % BLOCK;
        let fits = tail > 0 && record.head_len() + tail <= BLOCK;
        Self { layout: if fits { Layout::InlineTail } else { Layout::Blocks }, size }
    }
}

impl<'a> Record<'a> {
    pub fn new(inode: &'a Inode) -> Result<Self> {
        let (xattrs, storage) =
            (encode_xattrs(inode)?, Storage { layout: Layout::Blocks, size: 0 });
        Ok(Self {
            inode,
            xattrs,
            entries: Vec::new(),
            links: 0,
            storage,
            first_block: 0,
            number: 0,
        })
    }

    fn head_len(&self) -> usize {
        INODE_LEN + self.xattrs.len()
    }

    fn tail_len(&self) -> usize {
        if self.storage.layout == Layout::InlineTail {
            self.storage.size as usize % BLOCK
        } else {
            0
        }
    }

    /// How much of it must lie within one block.
    pub fn unbroken_len(&self) -> usize {
        (self.head_len() + self.tail_len()).min(BLOCK)
    }

    pub fn len(&self) -> usize {
        match self.storage.layout {
            Layout::Compressed => {
                let map = MAP_ENTRY_LEN * self.storage.size.div_ceil(BLOCK as u64) as usize;
                self.head_len().next_multiple_of(8) + MAP_HEADER_LEN + map
            }
            _ => self.head_len() + self.tail_len(),
        }
    }

    /// How much of its data, before compression, lies in blocks.
    pub fn size_in_blocks(&self) -> u64 {
        self.storage.size - self.tail_len() as u64
    }

    pub fn blocks(&self) -> u64 {
        match &self.inode.kind {
            Kind::File(content) if self.storage.layout == Layout::Compressed => content
                .chunks()
                .iter()
                .map(|it| u64::from(it.stored_len).div_ceil(BLOCK as u64))
                .sum(),
            _ => self.size_in_blocks().div_ceil(BLOCK as u64),
        }
    }

    /// The data of a folder or a link.
    pub fn own_bytes(&self, all: &[Record]) -> Option<Cow<'a, [u8]>> {
        let describe = |index: usize| (all[index].number, file_type(&all[index].inode.kind).0);
        match &self.inode.kind {
            Kind::Folder => Some(folder::encode(&self.entries, describe).into()),
            Kind::Symlink(target) => Some(target.as_bytes().into()),
            _ => None,
        }
    }

    pub fn encode(&self, serial: u32, all: &[Record]) -> Result<Vec<u8>> {
        const EXTENDED: u16 = 1;
        let Inode { kind, mode, uid, gid, .. } = self.inode;
        let address = match *kind {
            Kind::CharDevice(major, minor) | Kind::BlockDevice(major, minor) => {
                (minor & 0xff) | (major << 8) | ((minor & !0xff) << 12)
            }
            _ if self.storage.layout == Layout::Compressed => self.blocks() as u32,
            _ if self.blocks() == 0 => 0,
            _ => self.first_block,
        };
        let xattr_count = self.xattrs.len().checked_sub(12).map_or(0, |entries| entries / 4 + 1);
        let format = EXTENDED | (self.storage.layout as u16) << 1;

        let mut bytes = Vec::with_capacity(self.len());
        bytes.extend(
            [format, xattr_count as u16, file_type(kind).1 | mode, 0]
                .map(u16::to_le_bytes)
                .concat(),
        );
        bytes.extend(self.storage.size.to_le_bytes());
        bytes.extend([address, serial, *uid, *gid].map(u32::to_le_bytes).concat());
        bytes.extend(EPOCH.to_le_bytes());
        bytes.extend([0, self.links].map(u32::to_le_bytes).concat());
        bytes.resize(INODE_LEN, 0);
        bytes.extend(&self.xattrs);

        let data = match (self.storage.layout, kind) {
            (Layout::Blocks, _) => None,
            (Layout::Compressed, Kind::File(content)) => {
                bytes.resize(bytes.len().next_multiple_of(8), 0);
                encode_map(&mut bytes, content, self.first_block);
                None
            }
            (_, Kind::File(content)) => {
                content.chunks().last().map(|it| content.plain_bytes(it)).transpose()?
            }
            _ => self.own_bytes(all),
        };
        bytes.extend(data.iter().flat_map(|data| &data[data.len() - self.tail_len()..]));
        Ok(bytes)
    }
}

/// As a folder's entry has it, and as a mode has it.
fn file_type(kind: &Kind) -> (u8, u16) {
    match kind {
        Kind::File(_) => (1, 0o100_000),
        Kind::Folder => (2, 0o040_000),
        Kind::CharDevice(..) => (3, 0o020_000),
        Kind::BlockDevice(..) => (4, 0o060_000),
        Kind::Fifo => (5, 0o010_000),
        Kind::Symlink(_) => (7, 0o120_000),
    }
}

/// One entry for each block of the plain file. A compressed chunk's first entry has its address,
/// and the others the distance to its start and its end.
fn encode_map(bytes: &mut Vec<u8>, content: &Content, mut block: u32) {
    const BIG_CLUSTERS: u8 = 2;
    const PLAIN: u32 = 0;
    const HEAD: u32 = 1;
    const REST: u32 = 2;
    /// Marks the second entry's distance as the chunk's number of blocks instead.
    const BLOCK_COUNT: u32 = 1 << 11;

    bytes.extend([0, 0, 0, 0, BIG_CLUSTERS, 0, ZSTD, 0]);
    bytes.extend([0; 8]);
    let mut push =
        |kind: u32, value: u32| bytes.extend([kind, value].map(u32::to_le_bytes).concat());
    for (chunk, start) in content.chunks().iter().zip((0..).step_by(CHUNK)) {
        let plain_blocks = (content.size() - start).min(CHUNK as u64).div_ceil(BLOCK as u64) as u32;
        let stored_blocks = chunk.stored_len.div_ceil(BLOCK as u32);
        for index in 0..plain_blocks {
            let to_end = (plain_blocks - index) << 16;
            match (chunk.is_compressed, index) {
                (false, _) => push(PLAIN, block + index),
                (true, 0) => push(HEAD, block),
                (true, 1) => push(REST, BLOCK_COUNT | stored_blocks | to_end),
                (true, _) => push(REST, index | to_end),
            }
        }
        block += stored_blocks;
    }
}

fn encode_xattrs(inode: &Inode) -> Result<Vec<u8>> {
    let prefixes = [
        ("user.", 1),
        ("system.posix_acl_access", 2),
        ("system.posix_acl_default", 3),
        ("trusted.", 4),
        ("security.", 6),
    ];
    let mut bytes = vec![0; if inode.xattrs.is_empty() { 0 } else { 12 }];
    for (name, value) in &inode.xattrs {
        let unfit = || format!("the extended attribute {name} does not fit EROFS");
        let split =
            prefixes.iter().find_map(|(prefix, index)| Some((name.strip_prefix(prefix)?, *index)));
        let (rest, index) = split.with_context(unfit)?;
        bytes.extend([u8::try_from(rest.len()).with_context(unfit)?, index]);
        bytes.extend(u16::try_from(value.len()).with_context(unfit)?.to_le_bytes());
        bytes.extend(rest.bytes().chain(value.iter().copied()));
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        ensure!(bytes.len() < 4 * usize::from(u16::MAX), unfit());
    }
    Ok(bytes)
}
