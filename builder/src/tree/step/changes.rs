//! Finds what a step did to its scratch copy of the tree.

use std::collections::{BTreeMap, HashMap};
use std::fs::{Metadata, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

use crate::content::{Entry, EntryKind, PackWriter, is_kept_xattr};
use crate::digest::Digest;
use crate::path::ImagePath;
use crate::store::{Stamp, Store};
use crate::tree::layer::WHITEOUT;
use crate::tree::{EPOCH, Inode, Supplier, Tree, place};

const CAPABILITY: &str = "security.capability";

pub struct Snapshot {
    stamps: BTreeMap<ImagePath, Stamp>,
    /// What each file on the disk stands for, wherever the step moves it.
    inodes: HashMap<FileId, Arc<Inode>>,
}

/// A new file may get a deleted one's number, but not its time of birth.
type FileId = (u64, SystemTime);

fn file_id(metadata: &Metadata) -> Option<FileId> {
    Some((metadata.ino(), metadata.created().ok()?))
}

impl Snapshot {
    pub fn take(root: &Path, tree: &Tree) -> Result<Self> {
        let (mut stamps, mut inodes) = (BTreeMap::new(), HashMap::new());
        for (path, node) in tree.iter() {
            if let Ok(metadata) = root.join(path.relative()).symlink_metadata() {
                stamps.insert(path.clone(), Stamp::of(&metadata));
                inodes.extend(file_id(&metadata).map(|id| (id, node.inode.clone())));
            }
        }
        // The root's metadata is the last that an export sets.
        Stamp::of(&fs_err::metadata(root)?).settle();
        Ok(Self { stamps, inodes })
    }

    /// What differs under `root` now, with whiteouts for what is gone. A step cannot see owners,
    /// so a file keeps the one that it had, or that its path has in `tree`.
    pub fn layer(&self, root: &Path, tree: &Tree, store: &Store) -> Result<Tree> {
        let mut now = BTreeMap::new();
        walk(root, ImagePath::root(), &mut now)?;
        let is_changed = |path: &ImagePath| self.stamps.get(path) != Some(&Stamp::of(&now[path]));
        let is_folder = |path: &ImagePath| now.get(path).is_some_and(Metadata::is_dir);
        let gone = self.stamps.keys().filter(|path| !now.contains_key(*path));
        let gone = gone.filter_map(|path| Some((path.parent().filter(is_folder)?, path.name())));
        let gone: Vec<_> = gone.collect();

        // Every folder on the way goes in too, or applying the layer would reset its mode.
        let mut included = BTreeMap::new();
        for path in now.keys().filter(|path| is_changed(path)).chain(gone.iter().map(|it| &it.0)) {
            let with_folders = path.ancestors().chain([&**path]);
            included.extend(with_folders.filter_map(|path| now.get_key_value(path)));
        }
        included.extend(now.first_key_value());

        let mut pack = PackWriter::new(store.scratch_file()?, &|_| true)?;
        for (path, metadata) in &included {
            let same = file_id(metadata).and_then(|id| self.inodes.get(&id));
            let old = same.or(tree.nodes.get(*path).map(|node| &node.inode));
            add(&mut pack, root, path, metadata, old.map(Arc::as_ref))?;
        }
        let scratch = store.scratch_folder()?;
        let pack = pack.finish(&scratch.path().join("layer"), &Digest::of(""))?;

        let (mut layer, supplier) = (Tree::default(), Supplier::derived("layer"));
        let mut inodes = HashMap::new();
        for (entry, metadata) in pack.entries.iter().zip(included.values()) {
            let inode = place::inode(&pack, entry).context("a file lost its contents")?;
            let inode = inodes.entry(metadata.ino()).or_insert(Arc::new(inode));
            layer.put(&entry.path, inode.clone(), &supplier)?;
        }
        for (folder, name) in gone {
            layer.put(&folder.join(&format!("{WHITEOUT}{name}"))?, Inode::file("")?, &supplier)?;
        }
        Ok(layer)
    }
}

fn walk(root: &Path, path: ImagePath, found: &mut BTreeMap<ImagePath, Metadata>) -> Result<()> {
    let file = root.join(path.relative());
    let metadata = fs_err::symlink_metadata(&file)?;
    if metadata.is_dir() {
        fs_err::set_permissions(&file, Permissions::from_mode(0o700))?;
        for entry in fs_err::read_dir(&file)? {
            let name = entry?.file_name();
            let name = name.to_str().with_context(|| format!("a name in {path} is not UTF-8"))?;
            walk(root, path.join(name)?, found)?;
        }
    }
    if !metadata.file_type().is_socket() {
        found.insert(path, metadata);
    }
    Ok(())
}

fn add(
    pack: &mut PackWriter,
    root: &Path,
    path: &ImagePath,
    metadata: &Metadata,
    old: Option<&Inode>,
) -> Result<()> {
    ensure!(!path.name().starts_with(WHITEOUT), "a step may not make a name like {path}");
    let file = root.join(path.relative());
    let kind = if metadata.is_dir() {
        EntryKind::Folder
    } else if metadata.is_symlink() {
        let target = fs_err::read_link(&file)?.into_os_string().into_string();
        EntryKind::Symlink(target.ok().with_context(|| format!("the link {path} is not UTF-8"))?)
    } else if metadata.is_file() {
        fs_err::set_permissions(&file, Permissions::from_mode(0o600))?;
        EntryKind::File(None)
    } else {
        EntryKind::Fifo
    };
    let mut entry = Entry::new(path.clone(), kind, (metadata.mode() & 0o7777) as u16);
    if let Some(old) = old {
        (entry.uid, entry.gid, entry.xattrs) = (old.uid, old.gid, old.xattrs.clone());
    }
    // As in the kernel, a program that is written to loses its capabilities.
    if metadata.mtime() != EPOCH as i64 {
        entry.xattrs.remove(CAPABILITY);
    }
    for name in xattr::list(&file)?.filter_map(|name| name.into_string().ok()) {
        if let Some(value) = xattr::get(&file, &name)?.filter(|_| is_kept_xattr(&name)) {
            let value = if name == CAPABILITY { for_any_namespace(value) } else { value };
            entry.xattrs.insert(name, value);
        }
    }
    if metadata.is_file() {
        pack.add(entry, fs_err::File::open(file)?)
    } else {
        pack.add(entry, std::io::empty())
    }
}

/// Capabilities set in a user namespace (revision 3) end in the id of whoever ran the build.
fn for_any_namespace(mut capabilities: Vec<u8>) -> Vec<u8> {
    const REVISION: usize = 3;
    if capabilities.get(REVISION) == Some(&3) {
        capabilities[REVISION] = 2;
        capabilities.truncate(20);
    }
    capabilities
}
