//! Writes a bundle, whose bytes depend on the recipe, its files, its lock and kimg's commit alone.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

use super::{DOWNLOADS, FILES, HEAD, Head, LOCK, VERSION};
use crate::digest::{Digest, FINGERPRINT, Hasher};
use crate::format::{BUFFER, file_header};
use crate::recipe::{LocalPath, Origin};
use crate::tree::{self, Assembler, Inode, Supplier, Tree};
use crate::{atomic, progress};

/// The store must hold all that the lock pins.
pub fn write(inputs: Assembler, path: &Path) -> Result<()> {
    let Assembler { recipe, lock, store, .. } = inputs;
    progress::note(format_args!("writing {}", path.display()));
    let (tree, files) = gather(inputs)?;
    let mut hasher = Hasher::default();
    let files_size = io::copy(&mut tree::tar::reader(&tree), &mut hasher)?;
    let head = Head {
        version: VERSION,
        kimg: FINGERPRINT.to_owned(),
        recipe: recipe.documents[0].0.to_string(),
        files,
        files_sha256: hasher.finish(),
    };
    let head = serde_json::to_vec_pretty(&head)?;

    atomic::renew(path, HEAD, |file| {
        let mut tar = tar::Builder::new(BufWriter::with_capacity(BUFFER, file));
        tar.append(&file_header(HEAD, head.len() as u64)?, &head[..])?;
        tar.append(&file_header(FILES, files_size)?, tree::tar::reader(&tree))?;
        for digest in BTreeSet::from_iter(lock.digests()) {
            let (name, file) = (format!("{DOWNLOADS}{digest}"), store.open_download(&digest)?);
            tar.append(&file_header(&name, file.metadata()?.len())?, file)?;
        }
        Ok(tar.into_inner()?.flush()?)
    })
}

/// A tree of all that is not a download, and its name for each file or folder that recipes name.
fn gather(inputs: Assembler) -> Result<(Tree, BTreeMap<String, String>)> {
    let Assembler { recipe, lock, .. } = inputs;
    let (mut tree, mut names) = (Tree::default(), BTreeMap::new());
    let supplier = Supplier::derived("bundle");
    tree.put(LOCK, Inode::file(lock.text()?)?, &supplier)?;

    for (file, document) in &recipe.documents {
        // A recipe that is reached by two paths stays one file, or it would apply twice.
        let first = recipe.documents.iter().find(|(_, other)| Arc::ptr_eq(other, document));
        let name = copy_name(first.map_or(file, |(first, _)| first));
        tree.put(&name, Inode::file(&document.text)?, &supplier)?;
        names.insert(file.to_string(), name);
    }
    for (origin, _) in recipe.origins() {
        let Origin::Source(source) = origin else { continue };
        let name = copy_name(source);
        if names.insert(source.to_string(), name.clone()).is_none() {
            for (path, inode) in inputs.members_of(source)? {
                tree.put(&format!("/{name}{}", path.trim_end_matches('/')), inode, &supplier)?;
            }
        }
    }
    Ok((tree, names))
}

/// One name, recognisable and unique, for a path that may be absolute or lead upwards.
fn copy_name(file: &LocalPath) -> String {
    let plain = file.file_name().replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    format!("{}-{plain:.80}", Digest::of(file.to_string()).short())
}
