//! Divides a root into layers so that a change disturbs few of them, and small ones.
//!
//! A path's layer follows from that path and its supplier, not from its neighbours.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use crate::path::ImagePath;
use crate::tree::{Node, SupplierKind, Tree};

/// Together these keep well under the 125 layers that Docker can stack.
const BUCKETS: u64 = 16;
const MAX_LARGE_FILES: usize = 64;

const LARGE: u64 = 4 << 20;

/// In the order of stacking.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Layer<'a> {
    /// Packages, archives and images, which change as wholes.
    Inputs(u64),
    LargeFile(&'a ImagePath),
    /// What users edit, and what follows from it.
    Files(u64),
}

pub fn divide(tree: &Tree) -> Vec<Tree> {
    let sizes = tree.iter().filter_map(|(path, node)| Some((node.content()?.stored_size(), path)));
    let mut large: Vec<_> = sizes.filter(|(size, _)| *size >= LARGE).collect();
    large.sort_by_key(|(size, _)| Reverse(*size));
    let large: HashSet<_> = large.into_iter().take(MAX_LARGE_FILES).map(|(_, path)| path).collect();

    let bucket = |name: &str| xxh3_64(name.as_bytes()) % BUCKETS;
    let layer_of = |path, node: &Node| match node.supplier.kind {
        _ if large.contains(path) => Layer::LargeFile(path),
        SupplierKind::Base | SupplierKind::Package | SupplierKind::Other => {
            Layer::Inputs(bucket(&node.supplier.name))
        }
        SupplierKind::File(_) | SupplierKind::Step | SupplierKind::Derived => {
            Layer::Files(bucket(path))
        }
    };
    // Hard links cannot cross layers.
    let mut by_inode = HashMap::new();
    tree.divide(|path, node| {
        *by_inode.entry(Arc::as_ptr(&node.inode)).or_insert_with(|| layer_of(path, node))
    })
}
