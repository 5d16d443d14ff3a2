//! One tree, many writers. Their bytes depend on the tree and the recipe alone.

mod boot;
pub mod disk;
pub mod erofs;
pub mod fat;
pub mod gce;
pub mod iso;
mod microcode;
pub mod oci;
pub mod pxe;
pub mod qcow2;
pub mod spdx;
mod uki;
pub mod update;
mod verity;

use std::io::{self, Write};

use anyhow::Result;

use crate::tree::tar::{Piece, pieces};
use crate::tree::{EPOCH, Tree};

/// Enough to make a write cheap, and to keep all cores busy with what it holds.
pub const BUFFER: usize = 4 << 20;

pub fn write_rootfs(tree: &Tree, out: impl Write) -> Result<()> {
    let mut out = io::BufWriter::with_capacity(BUFFER, out);
    for piece in pieces(tree) {
        match piece? {
            Piece::Bytes(bytes) => out.write_all(&bytes)?,
            Piece::Content(content) => content.write_to(&mut out)?,
        }
    }
    Ok(out.flush()?)
}

pub fn write_listing(tree: &Tree, out: impl Write) -> Result<()> {
    let mut out = io::BufWriter::new(out);
    for line in tree.listing() {
        writeln!(out, "{}", serde_json::to_string(&line)?)?;
    }
    Ok(out.flush()?)
}

/// For a plain file in an archive of kimg's own.
pub fn file_header(path: &str, size: u64) -> io::Result<tar::Header> {
    let mut header = tar::Header::new_gnu();
    header.set_path(path)?;
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(EPOCH);
    header.set_cksum();
    Ok(header)
}
