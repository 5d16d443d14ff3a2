//! dm-verity's hash tree: SHA-256, format 1.
//!
//! A slot holds blocks of EROFS, one block with veritysetup's header, then the tree from its top down.
//! The header serves outside tools only: nothing vouches for it, so the agent never reads it.

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use hex::FromHex;
use ring::digest::{self, SHA256};
use serde::{Deserialize, Serialize};

use crate::layout::BLOCK;

pub type Hash = [u8; 32];

const HASHES_IN_BLOCK: u64 = BLOCK / size_of::<Hash>() as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verity {
    #[serde(with = "hex")]
    pub root_hash: Hash,
    #[serde(with = "hex")]
    pub salt: Hash,
    pub data_blocks: u64,
}

pub fn hash(salt: &Hash, block: &[u8]) -> Hash {
    let mut context = digest::Context::new(&SHA256);
    context.update(salt);
    context.update(block);
    context.finish().as_ref().try_into().expect("SHA-256 has 32 bytes")
}

/// The blocks of a slot with this many of data.
pub fn slot_blocks(data_blocks: u64) -> u64 {
    let above = |&blocks: &u64| (blocks > 1).then(|| blocks.div_ceil(HASHES_IN_BLOCK));
    1 + std::iter::successors(Some(data_blocks), above).sum::<u64>()
}

impl Verity {
    /// The kernel argument whose value is this, as `ROOT_HASH:SALT:DATA_BLOCKS`.
    pub const ARGUMENT: &str = "kimg.verity";

    /// From the hashes of two or more blocks. Also gives all that follows those blocks in a slot.
    pub fn over(salt: Hash, mut hashes: Vec<Hash>) -> (Self, Vec<u8>) {
        let (data_blocks, mut levels) = (hashes.len() as u64, Vec::new());
        while hashes.len() > 1 {
            let mut level = hashes.into_flattened();
            level.resize(level.len().next_multiple_of(BLOCK as usize), 0);
            hashes = level.chunks(BLOCK as usize).map(|block| hash(&salt, block)).collect();
            levels.push(level);
        }
        let verity = Self { root_hash: hashes[0], salt, data_blocks };
        levels.push(verity.header());
        levels.reverse();
        (verity, levels.concat())
    }

    pub fn first_hash_block(&self) -> u64 {
        self.data_blocks + 1
    }

    /// Where in a slot the hashes of its data are.
    pub fn leaves(&self) -> Range<u64> {
        let blocks = slot_blocks(self.data_blocks) - self.data_blocks.div_ceil(HASHES_IN_BLOCK);
        blocks * BLOCK..blocks * BLOCK + self.data_blocks * size_of::<Hash>() as u64
    }

    /// Whether the slot that starts at that byte has this tree's top.
    pub fn is_in(&self, disk: &File, start: u64) -> bool {
        let mut top = [0; BLOCK as usize];
        disk.read_exact_at(&mut top, start + self.first_hash_block() * BLOCK).is_ok()
            && hash(&self.salt, &top) == self.root_hash
    }

    fn header(&self) -> Vec<u8> {
        let mut header = b"verity\0\0".to_vec();
        header.extend([1, 1].map(u32::to_le_bytes).concat()); // its own version, and the hash format's
        header.extend(&self.root_hash[..16]); // a UUID
        header.extend(b"sha256");
        header.resize(64, 0);
        header.extend([BLOCK as u32; 2].map(u32::to_le_bytes).concat());
        header.extend(self.data_blocks.to_le_bytes());
        header.extend((self.salt.len() as u64).to_le_bytes());
        header.extend(self.salt);
        header.resize(BLOCK as usize, 0);
        header
    }
}

impl fmt::Display for Verity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (root_hash, salt) = (hex::encode(self.root_hash), hex::encode(self.salt));
        write!(f, "{root_hash}:{salt}:{}", self.data_blocks)
    }
}

impl FromStr for Verity {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let [root_hash, salt, data_blocks] = text.split(':').collect::<Vec<_>>()[..] else {
            bail!("{} is not ROOT_HASH:SALT:DATA_BLOCKS", Self::ARGUMENT);
        };
        let data_blocks = data_blocks.parse::<u32>().ok().filter(|blocks| *blocks >= 2);
        Ok(Self {
            root_hash: FromHex::from_hex(root_hash).context("bad root hash")?,
            salt: FromHex::from_hex(salt).context("bad salt")?,
            data_blocks: data_blocks.context("bad block count")?.into(),
        })
    }
}
