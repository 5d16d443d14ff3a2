//! One tree, many writers. Their bytes depend on the tree and the recipe alone.

mod boot;
pub mod disk;
pub mod erofs;
pub mod fat;
pub mod oci;
pub mod spdx;
mod uki;
mod verity;

use std::io::Write;

use anyhow::Result;

use crate::tree::Tree;
use crate::tree::tar::{self, Piece};

/// Enough to make a write cheap, and to keep all cores busy with what it holds.
const BUFFER: usize = 4 << 20;

pub fn write_rootfs(tree: &Tree, out: impl Write) -> Result<()> {
    let mut out = std::io::BufWriter::with_capacity(BUFFER, out);
    for piece in tar::pieces(tree) {
        match piece? {
            Piece::Bytes(bytes) => out.write_all(&bytes)?,
            Piece::Content(content) => content.write_to(&mut out)?,
        }
    }
    Ok(out.flush()?)
}

pub fn write_listing(tree: &Tree, out: impl Write) -> Result<()> {
    let mut out = std::io::BufWriter::new(out);
    for line in tree.listing() {
        writeln!(out, "{}", serde_json::to_string(&line)?)?;
    }
    Ok(out.flush()?)
}
