//! The root as an OCI image, in a tar of its layout.
//!
//! The layer is zstd, whose frames can be strung together: the files' chunks are copied as they
//! are stored, and only what lies between them is compressed here.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;

use anyhow::Result;
use kimg_firstboot::layout::IMAGE_NAME;
use serde_json::json;

use super::BUFFER;
use crate::content::{self, CHUNK};
use crate::digest::{Digest, Hasher};
use crate::recipe::{Process, Recipe};
use crate::tree::tar::{self as tree_tar, Piece};
use crate::tree::{EPOCH, Tree, oci};

const RECORD: u64 = 512;
const INIT: &str = "/sbin/init";

/// `file` must be empty.
pub fn write(tree: &Tree, recipe: &Recipe, file: &File) -> Result<()> {
    // The layer goes first, and its header is filled in once its name and size are known.
    let mut out = BufWriter::with_capacity(BUFFER, file);
    out.write_all(&[0; RECORD as usize])?;
    let mut plain = Hasher::default();
    let (layer, hashed) =
        rayon::join(|| write_layer(tree, &mut out), || super::write_rootfs(tree, &mut plain));
    let ((layer, size), ()) = (layer?, hashed?);
    out.write_all(&vec![0; (size.next_multiple_of(RECORD) - size) as usize])?;

    let cmd = tree.file(INIT).map(|_| INIT.to_owned()).into_iter().collect();
    let config =
        oci::config(recipe.arch, &Process { cmd, ..Process::default() }, &[plain.finish()]);
    let describe = |kind, text: &str| oci::descriptor(kind, &Digest::of(text), text.len() as u64);
    let layers = vec![oci::descriptor(&format!("{}+zstd", oci::LAYER), &layer, size)];
    let manifest = oci::manifest(describe(oci::CONFIG, &config), layers);
    let mut entry = describe(oci::MANIFEST, &manifest);
    let name = format!("localhost/{}:latest", recipe.name.to_lowercase());
    entry["annotations"] = json!({ IMAGE_NAME: name, oci::REF_NAME: "latest" });

    let mut archive = tar::Builder::new(out);
    for (path, text) in [
        (oci::blob_path(&Digest::of(&config)), config),
        (oci::blob_path(&Digest::of(&manifest)), manifest),
        ("index.json".to_owned(), oci::index(vec![entry])),
        ("oci-layout".to_owned(), oci::LAYOUT.to_owned()),
    ] {
        archive.append(&header(&path, text.len() as u64)?, text.as_bytes())?;
    }
    archive.into_inner()?.flush()?;
    Ok(file.write_all_at(header(&oci::blob_path(&layer), size)?.as_bytes(), 0)?)
}

fn header(path: &str, size: u64) -> io::Result<tar::Header> {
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

/// Returns the layer's digest and size.
fn write_layer(tree: &Tree, out: impl Write) -> io::Result<(Digest, u64)> {
    let mut frames = Frames { out, plain: Vec::new(), hasher: Hasher::default(), size: 0 };
    for piece in tree_tar::pieces(tree) {
        match piece? {
            Piece::Bytes(bytes) => frames.add_plain(&bytes)?,
            Piece::Content(content) => content.chunks().iter().try_for_each(|chunk| {
                let bytes = content.stored_bytes(chunk)?;
                if chunk.is_compressed {
                    frames.add_frame(&bytes)
                } else {
                    frames.add_plain(&bytes)
                }
            })?,
        }
    }
    frames.add_frame(&[])?;
    Ok((frames.hasher.finish(), frames.size))
}

struct Frames<W> {
    out: W,
    /// Waiting to become a frame.
    plain: Vec<u8>,
    hasher: Hasher,
    size: u64,
}

impl<W: Write> Frames<W> {
    fn add_plain(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.plain.extend_from_slice(bytes);
        if self.plain.len() < CHUNK { Ok(()) } else { self.add_frame(&[]) }
    }

    fn add_frame(&mut self, frame: &[u8]) -> io::Result<()> {
        let waiting =
            if self.plain.is_empty() { Vec::new() } else { content::compress(&self.plain)? };
        self.plain.clear();
        for bytes in [&waiting, frame] {
            self.hasher.update(bytes);
            self.size += bytes.len() as u64;
            self.out.write_all(bytes)?;
        }
        Ok(())
    }
}
