//! Tests of `kimg` as a builder of images.

mod archives;
mod cache;
mod debian;
mod downloads;
mod dpkg_parity;
mod erofs;
mod faults;
mod images;
mod judges;
mod lints;
mod recipes;
mod reproducible;
mod steps;

use std::path::{Path, PathBuf};
use std::process::Command;

use kimg_tests::succeed;
use sha2::{Digest, Sha256};

fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Bytes that do not compress, the same for the same seed.
fn noise(seed: u64, len: usize) -> Vec<u8> {
    let blocks =
        (0u64..).flat_map(|index| Sha256::digest([seed, index].map(u64::to_le_bytes).concat()));
    blocks.take(len).collect()
}

struct Mount(PathBuf);

impl Mount {
    fn new(arguments: &[&str], source: &Path, at: PathBuf) -> Self {
        std::fs::create_dir_all(&at).unwrap();
        succeed(Command::new("mount").args(arguments).arg(source).arg(&at));
        Self(at)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        succeed(Command::new("umount").arg(&self.0));
    }
}
