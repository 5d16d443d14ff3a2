//! Cuts a stream into chunks, and compresses them on all cores.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::sync::mpsc;

use kimg_firstboot::layout::BLOCK;
use xxhash_rust::xxh3::xxh3_64;
use zstd::bulk::Compressor;

use super::{CHUNK, Chunk, Role, Stored};
use crate::digest::Hasher;

const LEVEL: i32 = 3;

/// How far reading may run ahead of compressing, which bounds memory.
const CHUNKS_IN_FLIGHT: usize = 8;

/// One zstd frame.
pub fn compress(bytes: &[u8]) -> io::Result<Vec<u8>> {
    thread_local! {
        static ZSTD: RefCell<Compressor<'static>> =
            RefCell::new(Compressor::new(LEVEL).expect("the level is valid"));
    }
    ZSTD.with_borrow_mut(|zstd| zstd.compress(bytes))
}

/// Writes the chunks of `input` to `output`, which is at `offset`.
pub(super) fn encode(
    mut input: impl Read,
    output: &mut impl Write,
    mut offset: u64,
) -> io::Result<Stored> {
    let (mut hasher, mut size, mut chunks) = (Hasher::default(), 0, Vec::new());
    let mut write = |encoded: io::Result<(Vec<u8>, bool)>| {
        let (bytes, is_compressed) = encoded?;
        let stored_len = bytes.len() as u32;
        chunks.push(Chunk { offset, stored_len, is_compressed, checksum: xxh3_64(&bytes) });
        offset += u64::from(stored_len);
        output.write_all(&bytes)
    };
    let wait = |job: mpsc::Receiver<_>| job.recv().map_err(io::Error::other)?;

    let mut jobs = VecDeque::new();
    let last = loop {
        let mut plain = Vec::with_capacity(CHUNK);
        size += (&mut input).take(CHUNK as u64).read_to_end(&mut plain)? as u64;
        hasher.update(&plain);
        if plain.len() < CHUNK {
            break (!plain.is_empty()).then(|| encode_chunk(plain));
        }
        let (sender, receiver) = mpsc::channel();
        rayon::spawn(move || drop(sender.send(encode_chunk(plain))));
        jobs.push_back(receiver);
        if jobs.len() > CHUNKS_IN_FLIGHT {
            jobs.pop_front().map(wait).into_iter().try_for_each(&mut write)?;
        }
    };
    jobs.into_iter().map(wait).chain(last).try_for_each(write)?;
    Ok(Stored { digest: hasher.finish(), size, chunks, role: Role::Plain })
}

fn encode_chunk(plain: Vec<u8>) -> io::Result<(Vec<u8>, bool)> {
    let blocks = |bytes: &[u8]| bytes.len().div_ceil(BLOCK as usize);
    if blocks(&plain) > 1 {
        let compressed = compress(&plain)?;
        if blocks(&compressed) < blocks(&plain) {
            return Ok((compressed, true));
        }
    }
    Ok((plain, false))
}
