//! The root as an OCI image, in a tar of its layout.
//!
//! The layers are zstd, whose frames can be strung together: the files' chunks are copied as they
//! are stored, and only what lies between them is compressed here.

mod layers;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use kimg_firstboot::layout::IMAGE_NAME;
use serde_json::{Value, json};

use super::{BUFFER, file_header};
use crate::content::{self, CHUNK};
use crate::digest::{Digest, Hasher};
use crate::oci;
use crate::problem::Problem;
use crate::recipe::{Process, Recipe};
use crate::tree::layer::WHITEOUT;
use crate::tree::tar::{self as tree_tar, Piece};
use crate::tree::{Tree, epoch_text};

const RECORD: u64 = 512;
const INIT: &str = "/sbin/init";

/// `file` must be empty.
pub fn write(tree: &Tree, recipe: &Recipe, file: &File) -> Result<()> {
    if let Some((path, node)) = tree.iter().find(|(path, _)| path.name().starts_with(WHITEOUT)) {
        let problem = Problem::new(format!("in an OCI image, {path} would stand for a removal"));
        bail!(problem.at(&node.supplier.place).hint("rename or `remove` it"));
    }
    let layers = layers::divide(tree);
    let plain_digest = |layer| {
        let mut plain = Hasher::default();
        super::write_rootfs(layer, &mut plain).map(|()| plain.finish())
    };
    let (descriptors, plain_digests) = rayon::join(
        || write_layers(&layers, file),
        || layers.iter().map(plain_digest).collect::<Result<Vec<_>>>(),
    );

    let cmd = tree.file(INIT).map(|_| INIT.to_owned()).into_iter().collect();
    let process = Process { cmd, ..Process::default() };
    let config = oci::config(recipe.arch, &process, &epoch_text(), &plain_digests?);
    let describe = |kind, text: &str| oci::descriptor(kind, &Digest::of(text), text.len() as u64);
    let manifest = oci::manifest(describe(oci::CONFIG, &config), descriptors?);
    let mut entry = describe(oci::MANIFEST, &manifest);
    let name = format!("localhost/{}:latest", recipe.name.to_lowercase());
    entry["annotations"] = json!({ IMAGE_NAME: name, oci::REF_NAME: "latest" });

    let mut archive = tar::Builder::new(BufWriter::new(file));
    for (path, text) in [
        (oci::blob_path(&Digest::of(&config)), config),
        (oci::blob_path(&Digest::of(&manifest)), manifest),
        ("index.json".to_owned(), oci::index(vec![entry])),
        ("oci-layout".to_owned(), oci::LAYOUT.to_owned()),
    ] {
        archive.append(&file_header(&path, text.len() as u64)?, text.as_bytes())?;
    }
    Ok(archive.into_inner()?.flush()?)
}

/// Where in an archive each blob lies.
pub type Places = BTreeMap<Digest, Range<u64>>;

/// The manifest of an archive that [`write`] wrote, and the places of its other blobs.
pub fn read_back(path: &Path) -> Result<(Vec<u8>, Places)> {
    let mut blobs = Vec::new();
    let file = fs_err::File::open(path)?.into_file();
    for member in tar::Archive::new(&file).entries_with_seek()? {
        let member = member?;
        if let Some(digest) = str::from_utf8(&member.path_bytes())?.strip_prefix(oci::BLOBS) {
            let start = member.raw_file_position();
            blobs.push((digest.parse()?, start..start + member.size()));
        }
    }
    let (_, last) = blobs.pop().context("the archive has no manifest")?;
    let mut manifest = vec![0; (last.end - last.start) as usize];
    file.read_exact_at(&mut manifest, last.start)?;
    Ok((manifest, blobs.into_iter().collect()))
}

/// Returns their descriptors. Each one's header is filled in once its name and size are known.
fn write_layers(layers: &[Tree], file: &File) -> Result<Vec<Value>> {
    let mut out = BufWriter::with_capacity(BUFFER, file);
    let mut write = |layer| {
        let start = out.stream_position()?;
        out.write_all(&[0; RECORD as usize])?;
        let (digest, size) = write_layer(layer, &mut out)?;
        out.write_all(&vec![0; (size.next_multiple_of(RECORD) - size) as usize])?;
        out.flush()?;
        file.write_all_at(file_header(&oci::blob_path(&digest), size)?.as_bytes(), start)?;
        Ok(oci::descriptor(&format!("{}+zstd", oci::LAYER), &digest, size))
    };
    layers.iter().map(&mut write).collect()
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
