//! Applies an OCI layer to a tree: those of a base image, and what a step changed.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::{Supplier, Tree, place};
use crate::content::{Entry, EntryKind, Pack};
use crate::path::ImagePath;

/// Marks the removal of the name that follows.
pub const WHITEOUT: &str = ".wh.";
/// After [`WHITEOUT`], marks the removal of all that its folder held.
const OPAQUE: &str = ".wh..opq";

struct Layer<'a> {
    tree: &'a mut Tree,
    pack: &'a Pack,
    supplier: &'a Arc<Supplier>,
    /// What it has brought, and the folders above: whiteouts remove only from earlier layers.
    own: HashSet<String>,
}

/// `pack` must hold the contents of all its files.
pub fn apply(tree: &mut Tree, pack: &Pack, supplier: &Arc<Supplier>) -> Result<()> {
    let mut layer = Layer { tree, pack, supplier, own: HashSet::new() };
    for entry in &pack.entries {
        let applied = match entry.path.name().strip_prefix(WHITEOUT).zip(entry.path.parent()) {
            Some((name, folder)) => layer.white_out(&folder, name),
            None => layer.add(entry),
        };
        applied.with_context(|| format!("its layer is broken at {}", entry.path))?;
    }
    Ok(())
}

impl Layer<'_> {
    fn white_out(&mut self, folder: &ImagePath, name: &str) -> Result<()> {
        ensure!(!matches!(name, "" | "."), "the whiteout names nothing");
        let folder = self.tree.resolve(folder)?;
        let top = if name == OPAQUE { folder } else { folder.join(name)? };
        // A link is removed, not followed.
        let is_folder = self.tree.get(&top).is_some_and(|node| node.is_folder());
        let held = self.tree.descendants(&top).filter(|_| is_folder).map(|(path, _)| path.clone());
        let mut gone: Vec<_> = held.collect();
        gone.extend((name != OPAQUE).then_some(top));
        for path in gone.iter().filter(|path| !self.own.contains(&***path)) {
            self.tree.nodes.remove(path);
        }
        Ok(())
    }

    fn add(&mut self, entry: &Entry) -> Result<()> {
        let path = self.tree.locate(&entry.path)?;
        let inode = match &entry.kind {
            EntryKind::HardLink(target) => {
                let node = self.tree.get(target).filter(|node| !node.is_folder());
                node.with_context(|| format!("it links to {target}, which is no file"))?
                    .inode
                    .clone()
            }
            _ => Arc::new(place::inode(self.pack, entry).context("the file has no contents")?),
        };
        // A layer repeats the folders on the way to what it changes.
        let is_folder = matches!(entry.kind, EntryKind::Folder);
        let repeated = self.tree.get(&path).filter(|old| is_folder && old.is_folder());
        let supplier = repeated.map_or(self.supplier, |old| &old.supplier).clone();
        self.tree.put(&path, inode, &supplier)?;
        self.own.extend(path.ancestors().chain([&*path]).map(str::to_owned));
        Ok(())
    }
}
