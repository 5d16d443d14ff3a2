//! Lays a part's entries into a tree, refusing what escapes and what clashes.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::part::{Part, Rule};
use super::{Inode, Kind, Node, Supplier, SupplierKind, Tree, clash, layer};
use crate::content::{Entry, EntryKind, Pack};
use crate::path::ImagePath;
use crate::problem::{Problem, suggestion};
use crate::recipe::{Archive, Body, File, Located, Patterns};

/// Tells whether the first package declares that it replaces files of the second.
pub type Replaces<'a> = &'a dyn Fn(&Supplier, &Supplier) -> bool;

impl Part<'_> {
    pub fn place(&self, tree: &mut Tree, replaces: Replaces) -> Result<()> {
        let mut place = || {
            if let Rule::File(file) = self.rule
                && let Some(inode) = written_out(file)?
                && let Some((target, true)) =
                    self.target(&Entry::new(ImagePath::root(), EntryKind::Folder, 0))?
            {
                let inode = self.adjust(inode, &ImagePath::root());
                return self.claim(tree, &target, Arc::new(inode), replaces);
            }
            self.packs.iter().try_for_each(|pack| match self.rule {
                Rule::Layers => layer::apply(tree, pack, &self.supplier),
                _ => self.place_pack(pack, tree, replaces),
            })
        };
        place().map_err(|error| self.blame(error))
    }

    fn place_pack(&self, pack: &Pack, tree: &mut Tree, replaces: Replaces) -> Result<()> {
        if let Rule::Archive(archive, _) = self.rule {
            check_selection(archive, pack)?;
        }
        // Left out, unless something in them is wanted: then their modes still count.
        let mut spare_folders: HashMap<ImagePath, _> = HashMap::new();
        let mut inodes: HashMap<&ImagePath, Option<Arc<Inode>>> = HashMap::new();
        for entry in &pack.entries {
            let name = entry.path.relative();
            let inode = match &entry.kind {
                EntryKind::HardLink(file) => inodes.get(file).cloned().with_context(|| {
                    format!("`{name}` is a hard link to `{}`, which is not in it", file.relative())
                })?,
                _ => inode(pack, entry).map(|inode| Arc::new(self.adjust(inode, &entry.path))),
            };
            if !matches!(entry.kind, EntryKind::Folder) {
                inodes.insert(&entry.path, inode.clone());
            }
            let (Some((target, is_wanted)), Some(inode)) = (self.target(entry)?, inode) else {
                continue;
            };
            if !is_wanted {
                if matches!(entry.kind, EntryKind::Folder) {
                    spare_folders.insert(target, inode);
                }
                continue;
            }
            if let Rule::File(file) = self.rule
                && file.mode.is_none()
                && inode.mode & 0o044 == 0
            {
                let cause = format!("{target} would be readable by all, but its source is private");
                bail!(
                    file.problem(cause)
                        .hint("`remove` it, give the entry a `mode`, or chmod the source")
                );
            }
            // Other inputs' links, like /lib, are followed. An input's own would let it choose
            // where it lands.
            tree.resolve_checking(target.ancestors().next().unwrap_or("/"), |link, node| {
                let is_own = Arc::ptr_eq(&node.supplier, &self.supplier);
                ensure!(!is_own, "`{name}` would be written through the link {link}");
                Ok(())
            })?;
            let folders: Vec<_> =
                target.ancestors().filter_map(|it| spare_folders.remove_entry(it)).collect();
            for (target, inode) in folders.into_iter().rev().chain([(target, inode)]) {
                self.claim(tree, &target, inode, replaces)?;
            }
        }
        Ok(())
    }

    /// Applies what the recipe says of modes and owners.
    fn adjust(&self, mut inode: Inode, entry: &ImagePath) -> Inode {
        match self.rule {
            Rule::Archive(archive, _) if !archive.keep_owners => {
                // A program that ran as its packer must not come to run as root.
                inode.mode &= if inode.uid == 0 { !0 } else { !0o4000 };
                inode.mode &= if inode.gid == 0 { !0 } else { !0o2000 };
                (inode.uid, inode.gid) = (0, 0);
            }
            Rule::File(file) => {
                let folder = file.path.parent().unwrap_or_else(ImagePath::root);
                let is_program = entry.is_root() && matches!(folder.name(), "bin" | "sbin");
                inode.mode = match (&inode.kind, file.mode, &file.body) {
                    (Kind::File(_), Some(mode), _) | (_, Some(mode), Body::Folder) => mode.0,
                    (Kind::File(_), None, _) if is_program => 0o755,
                    _ => inode.mode,
                };
            }
            _ => {}
        }
        inode
    }

    fn claim(
        &self,
        tree: &mut Tree,
        path: &ImagePath,
        inode: Arc<Inode>,
        replaces: Replaces,
    ) -> Result<()> {
        let Some(old) = tree.get(path) else { return tree.put(path, inode, &self.supplier) };
        let is_own = Arc::ptr_eq(&old.supplier, &self.supplier);
        if matches!(inode.kind, Kind::Folder)
            && !is_own
            && tree.follow(path).is_some_and(Node::is_folder)
        {
            if let Rule::File(file) = self.rule
                && let (Body::Folder, Some(mode)) = (&file.body, file.mode)
            {
                tree.edit(&tree.resolve(path)?, |folder| folder.mode = mode.0);
            }
            return Ok(());
        }
        if old.is_folder()
            && !matches!(inode.kind, Kind::Folder)
            && tree.children(path).next().is_some()
        {
            let cause = format!("{} would take the place of the folder {path}", self.supplier.name);
            bail!(
                Problem::new(cause).hint("end `path` with the file's name, or `remove` the folder")
            );
        }
        if is_own || self.overrides(path, old) || replaces(&self.supplier, &old.supplier) {
            tree.put(path, inode, &self.supplier)
        } else if is_same(&old.inode, &inode) || replaces(&old.supplier, &self.supplier) {
            Ok(())
        } else {
            Err(clash(path, &old.supplier, &self.supplier).into())
        }
    }

    fn overrides(&self, path: &ImagePath, old: &Node) -> bool {
        match self.rule {
            _ if self.replaces() || old.supplier.kind == SupplierKind::Base => true,
            Rule::File(file) if !old.is_folder() => match old.supplier.kind {
                SupplierKind::Package => path.is_within("/etc"),
                SupplierKind::File(rank) => rank < file.rank,
                _ => false,
            },
            _ => false,
        }
    }
}

/// The inode of an entry that the recipe holds in full.
fn written_out(file: &File) -> Result<Option<Inode>> {
    Ok(match &file.body {
        Body::Text(text) => Some(Inode::file(text)?),
        Body::Link(target) => Some(Inode::symlink(target)),
        Body::Folder => Some(Inode::folder()),
        Body::From(_) => None,
    })
}

/// None for hard links, and for files whose contents were not wanted.
pub fn inode(pack: &Pack, entry: &Entry) -> Option<Inode> {
    let (kind, mode) = match entry.kind {
        EntryKind::Folder => (Kind::Folder, entry.mode),
        EntryKind::File(_) => (Kind::File(pack.content(entry)?), entry.mode),
        EntryKind::Symlink(ref target) => (Kind::Symlink(target.clone()), 0o777),
        EntryKind::CharDevice(major, minor) => (Kind::CharDevice(major, minor), entry.mode),
        EntryKind::BlockDevice(major, minor) => (Kind::BlockDevice(major, minor), entry.mode),
        EntryKind::Fifo => (Kind::Fifo, entry.mode),
        EntryKind::HardLink(_) => return None,
    };
    Some(Inode { kind, mode, uid: entry.uid, gid: entry.gid, xattrs: entry.xattrs.clone() })
}

fn is_same(a: &Inode, b: &Inode) -> bool {
    let is_same_kind = match (&a.kind, &b.kind) {
        (Kind::File(a), Kind::File(b)) => a.digest() == b.digest(),
        (Kind::Symlink(a), Kind::Symlink(b)) => a == b,
        _ => false,
    };
    is_same_kind && (a.mode, a.uid, a.gid, &a.xattrs) == (b.mode, b.uid, b.gid, &b.xattrs)
}

/// A `strip` or an `include` that selects nothing would quietly leave the image without a file.
fn check_selection(archive: &Located<Archive>, pack: &Pack) -> Result<()> {
    let paths = || pack.entries.iter().filter_map(|entry| entry.strip(archive.strip));
    let cause = format!("nothing is left of {} after `strip = {}`", archive.name, archive.strip);
    ensure!(paths().next().is_some(), archive.problem(cause).hint("strip fewer folders"));
    for pattern in archive.include.iter().filter(|pattern| !pattern.is_exception()) {
        let alone = Patterns::new(std::slice::from_ref(pattern))?;
        if !paths().any(|path| alone.matches(&format!("/{path}"))) {
            let hint = suggestion(
                pattern.text(),
                paths(),
                "patterns match the archive's paths after `strip`",
            );
            let cause = format!("`{}` matches nothing in {}", pattern.text(), archive.name);
            bail!(Problem::new(cause).at(&pattern.place).hint(hint));
        }
    }
    Ok(())
}
