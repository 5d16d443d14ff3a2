//! Hashes blocks for dm-verity while they are being written, then appends the hash tree.

use std::io::{self, Write};

use kimg_firstboot::layout::{self, Verity};
use rayon::prelude::*;

use super::BUFFER;
use crate::digest::{Digest, Hasher};

const BLOCK: usize = layout::BLOCK as usize;

pub struct VerityWriter<W> {
    out: W,
    salt: Digest,
    pending: Vec<u8>,
    hashes: Vec<u8>,
}

/// The blocks of a slot with this many of data.
pub fn slot_blocks(data_blocks: u64) -> u64 {
    let above = |&blocks: &u64| (blocks > 1).then(|| blocks.div_ceil(BLOCK as u64 / 32));
    1 + std::iter::successors(Some(data_blocks), above).sum::<u64>()
}

impl<W: Write + Send> VerityWriter<W> {
    pub fn new(out: W, salt: Digest) -> Self {
        Self { out, salt, pending: Vec::with_capacity(BUFFER), hashes: Vec::new() }
    }

    fn drain(&mut self) -> io::Result<()> {
        let Self { out, salt, pending, hashes } = self;
        let (written, more) = rayon::join(|| out.write_all(pending), || hash_blocks(salt, pending));
        hashes.extend(more);
        pending.clear();
        written
    }

    /// What was written must be two or more whole blocks.
    pub fn finish(mut self) -> io::Result<Verity> {
        self.drain()?;
        let data_blocks = self.hashes.len() as u64 / 32;
        let (mut levels, mut hashes) = (Vec::new(), self.hashes);
        while hashes.len() > 32 {
            hashes.resize(hashes.len().next_multiple_of(BLOCK), 0);
            let above = hash_blocks(&self.salt, &hashes);
            levels.push(std::mem::replace(&mut hashes, above));
        }
        let root_hash = hashes.try_into().expect("one hash is left");
        let verity = Verity { root_hash, salt: self.salt.0, data_blocks };
        self.out.write_all(&header(&verity))?;
        levels.iter().rev().try_for_each(|level| self.out.write_all(level))?;
        Ok(verity)
    }
}

impl<W: Write + Send> Write for VerityWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.pending.len() == BUFFER {
            self.drain()?;
        }
        let count = bytes.len().min(BUFFER - self.pending.len());
        self.pending.extend_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn hash_blocks(salt: &Digest, blocks: &[u8]) -> Vec<u8> {
    let hash = |block: &[u8]| {
        let mut hasher = Hasher::default();
        hasher.update(&salt.0);
        hasher.update(block);
        hasher.finish().0
    };
    blocks.par_chunks(BLOCK).map(hash).collect::<Vec<_>>().into_flattened()
}

/// veritysetup's superblock.
fn header(verity: &Verity) -> Vec<u8> {
    let mut header = b"verity\0\0".to_vec();
    header.extend([1, 1].map(u32::to_le_bytes).concat()); // its own version, and the hash format's
    header.extend(Digest(verity.root_hash).uuid("verity").as_bytes());
    header.extend(b"sha256");
    header.resize(64, 0);
    header.extend([BLOCK as u32; 2].map(u32::to_le_bytes).concat());
    header.extend(verity.data_blocks.to_le_bytes());
    header.extend((verity.salt.len() as u64).to_le_bytes());
    header.extend(verity.salt);
    header.resize(BLOCK, 0);
    header
}
