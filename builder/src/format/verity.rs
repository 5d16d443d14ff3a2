//! Hashes blocks for dm-verity while they are being written, then appends the hash tree.

use std::io::{self, Write};

use kimg_firstboot::image::verity::{self, Hash, Verity};
use kimg_firstboot::layout::BLOCK;
use rayon::prelude::*;

use super::BUFFER;

pub struct VerityWriter<W> {
    out: W,
    salt: Hash,
    pending: Vec<u8>,
    hashes: Vec<Hash>,
}

impl<W: Write + Send> VerityWriter<W> {
    pub fn new(out: W, salt: Hash) -> Self {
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
        let (verity, tree) = Verity::over(self.salt, self.hashes);
        self.out.write_all(&tree).map(|()| verity)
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

pub fn hash_blocks(salt: &Hash, blocks: &[u8]) -> Vec<Hash> {
    blocks.par_chunks(BLOCK as usize).map(|block| verity::hash(salt, block)).collect()
}
