//! A tree in words: one line of JSON for each path.

use std::collections::BTreeMap;
use std::fmt;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Kind, Node, Tree};
use crate::digest::Digest;
use crate::path::ImagePath;

#[derive(Serialize, Deserialize)]
pub struct Line {
    pub path: ImagePath,
    #[serde(flatten)]
    pub facts: Facts,
    pub from: String,
}

#[derive(Serialize, Deserialize)]
pub struct Facts {
    #[serde(flatten)]
    kind: Described,
    mode: String,
    uid: u32,
    gid: u32,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    xattrs: BTreeMap<String, String>,
    /// The first path that names the same inode.
    #[serde(skip_serializing_if = "Option::is_none")]
    hard_link: Option<ImagePath>,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Described {
    Folder,
    File { size: u64, sha256: Digest },
    Symlink { target: String },
    CharDevice { major: u32, minor: u32 },
    BlockDevice { major: u32, minor: u32 },
    Fifo,
}

impl Tree {
    pub fn listing(&self) -> impl Iterator<Item = Line> {
        self.with_hard_links().map(|(path, node, hard_link)| Line {
            path: path.clone(),
            facts: facts(node, hard_link),
            from: node.supplier.name.clone(),
        })
    }

    /// Covers all that a format holds of the tree, and so not who supplied what.
    pub fn digest(&self) -> Digest {
        let lines: Vec<_> = Vec::from_iter(self.with_hard_links())
            .into_par_iter()
            .map(|(path, node, hard_link)| Digest::of_value(&(path, facts(node, hard_link))).0)
            .collect();
        Digest::of(lines.as_flattened())
    }
}

fn facts(node: &Node, hard_link: Option<&ImagePath>) -> Facts {
    let inode = &node.inode;
    let kind = match inode.kind {
        Kind::Folder => Described::Folder,
        Kind::File(ref file) => Described::File { size: file.size(), sha256: file.digest() },
        Kind::Symlink(ref target) => Described::Symlink { target: target.clone() },
        Kind::CharDevice(major, minor) => Described::CharDevice { major, minor },
        Kind::BlockDevice(major, minor) => Described::BlockDevice { major, minor },
        Kind::Fifo => Described::Fifo,
    };
    let xattrs = inode.xattrs.iter().map(|(name, value)| (name.clone(), hex::encode(value)));
    let (mode, xattrs) = (format!("{:04o}", inode.mode), xattrs.collect());
    Facts { kind, mode, uid: inode.uid, gid: inode.gid, xattrs, hard_link: hard_link.cloned() }
}

impl fmt::Display for Facts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}:{} ", self.mode, self.uid, self.gid)?;
        match &self.kind {
            Described::Folder => write!(f, "folder"),
            Described::File { size, sha256 } => write!(f, "{size} bytes ({})", sha256.short()),
            Described::Symlink { target } => write!(f, "link to {target}"),
            Described::CharDevice { major, minor } => write!(f, "character device {major}:{minor}"),
            Described::BlockDevice { major, minor } => write!(f, "block device {major}:{minor}"),
            Described::Fifo => write!(f, "pipe"),
        }?;
        self.xattrs.iter().try_for_each(|(name, value)| write!(f, ", {name}={value}"))?;
        self.hard_link.iter().try_for_each(|first| write!(f, ", same inode as {first}"))
    }
}
