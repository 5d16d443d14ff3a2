//! The contents of files, compressed once and in the form that images use.
//!
//! A file is cut into chunks of one size, each a zstd frame of its own. The bytes depend on the
//! file alone, so every format can copy them, to any position, without compressing again.

mod compression;
mod encode;
mod pack;
mod probe;
pub mod sealed;

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
pub use compression::decompressed;
pub use encode::compress;
pub use pack::{Entry, EntryKind, Pack, PackWriter, is_kept_xattr};
pub use probe::{Linkage, Role, module_fields, module_object};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::digest::Digest;

/// Larger chunks compress better, and smaller ones cost a node less to read at random.
pub const CHUNK: usize = 256 << 10;

#[derive(Clone)]
pub struct Content {
    stored: Arc<Stored>,
    backing: Arc<Backing>,
}

/// Where a file's chunks are, and what was learnt of it on the way there.
#[derive(Serialize, Deserialize)]
pub struct Stored {
    digest: Digest,
    size: u64,
    chunks: Vec<Chunk>,
    role: Role,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Chunk {
    offset: u64,
    pub stored_len: u32,
    /// False where compressing would not have saved a block.
    pub is_compressed: bool,
    checksum: u64,
}

enum Backing {
    Memory(Vec<u8>),
    Pack(std::fs::File, PathBuf),
}

impl Content {
    pub fn new(bytes: impl AsRef<[u8]>) -> Result<Self> {
        let mut encoded = Vec::new();
        let stored = encode::encode(bytes.as_ref(), &mut encoded, 0)?;
        let backing = Arc::new(Backing::Memory(encoded));
        Ok(Self { stored: probe::probed(stored, &backing, "")?, backing })
    }

    pub fn digest(&self) -> Digest {
        self.stored.digest
    }

    pub fn size(&self) -> u64 {
        self.stored.size
    }

    /// About what it adds to a disk image.
    pub fn stored_size(&self) -> u64 {
        self.chunks().iter().map(|chunk| u64::from(chunk.stored_len)).sum()
    }

    pub fn role(&self) -> &Role {
        &self.stored.role
    }

    pub fn chunks(&self) -> &[Chunk] {
        &self.stored.chunks
    }

    /// One of its chunks, as it is stored.
    pub fn stored_bytes(&self, chunk: &Chunk) -> io::Result<Cow<'_, [u8]>> {
        self.backing.read(chunk)
    }

    pub fn plain_bytes(&self, chunk: &Chunk) -> io::Result<Cow<'_, [u8]>> {
        self.backing.read_plain(chunk)
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader::new(&self.stored, &self.backing)
    }

    /// Decompresses on all cores.
    pub fn write_to(&self, out: &mut impl Write) -> io::Result<()> {
        for batch in self.chunks().chunks(16) {
            let batch: Vec<_> = batch.par_iter().map(|chunk| self.plain_bytes(chunk)).collect();
            batch.into_iter().try_for_each(|bytes| out.write_all(&bytes?))?;
        }
        Ok(())
    }

    pub fn bytes(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.size() as usize);
        self.reader().read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn text(&self) -> io::Result<String> {
        Ok(String::from_utf8_lossy_owned(self.bytes()?))
    }
}

impl Backing {
    fn read(&self, chunk: &Chunk) -> io::Result<Cow<'_, [u8]>> {
        let len = chunk.stored_len as usize;
        match self {
            Self::Memory(bytes) => Ok(bytes[chunk.offset as usize..][..len].into()),
            Self::Pack(file, path) => {
                let mut bytes = vec![0; len];
                let read = file.read_exact_at(&mut bytes, chunk.offset);
                if read.is_err() || xxh3_64(&bytes) != chunk.checksum {
                    return Err(Damaged::error(path));
                }
                Ok(bytes.into())
            }
        }
    }

    fn read_plain(&self, chunk: &Chunk) -> io::Result<Cow<'_, [u8]>> {
        thread_local!(static ZSTD: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default());
        let stored = self.read(chunk)?;
        if !chunk.is_compressed {
            return Ok(stored);
        }
        ZSTD.with_borrow_mut(|zstd| zstd.decompress(&stored, CHUNK)).map(Cow::Owned)
    }
}

pub struct Reader<'a> {
    stored: &'a Stored,
    backing: &'a Backing,
    position: u64,
    current: Option<(usize, Cow<'a, [u8]>)>,
}

impl<'a> Reader<'a> {
    fn new(stored: &'a Stored, backing: &'a Backing) -> Self {
        Self { stored, backing, position: 0, current: None }
    }
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.position >= self.stored.size {
            return Ok(0);
        }
        let (index, within) = (self.position as usize / CHUNK, self.position as usize % CHUNK);
        let (_, bytes) = match self.current.take_if(|(current, _)| *current == index) {
            Some(current) => self.current.insert(current),
            None => {
                self.current.insert((index, self.backing.read_plain(&self.stored.chunks[index])?))
            }
        };
        let count = (&bytes[within..]).read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Reader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::End(distance) => self.stored.size.saturating_add_signed(distance),
            SeekFrom::Current(distance) => self.position.saturating_add_signed(distance),
        };
        Ok(self.position)
    }
}

/// A store entry is not what was written.
#[derive(Debug)]
pub struct Damaged(PathBuf);

impl Damaged {
    pub fn error(path: &Path) -> io::Error {
        io::Error::new(io::ErrorKind::InvalidData, Self(path.to_owned()))
    }

    pub fn caused(error: &anyhow::Error) -> bool {
        let io_errors = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
        io_errors.filter_map(io::Error::get_ref).any(|inner| inner.is::<Self>())
    }
}

impl fmt::Display for Damaged {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the store entry {} is damaged", self.0.display())
    }
}

impl std::error::Error for Damaged {}
