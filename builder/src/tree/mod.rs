//! A root file system as a sorted map in memory. It is never unpacked to be built, so owners,
//! capabilities and devices need no privilege.

mod addons;
mod assemble;
mod baked;
mod derive;
pub mod export;
pub mod layer;
mod lint;
pub mod listing;
mod part;
mod place;
mod sources;
pub mod step;
pub mod tar;

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Included};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, bail, ensure};
pub use assemble::{Assembler, Assembly};
pub use derive::{KernelModules, Package};

use crate::content::Content;
use crate::path::{self, ImagePath};
use crate::problem::{Place, Problem};

/// The time of every file: 1980, the earliest that all formats can hold.
pub const EPOCH: u64 = 315_532_800;

pub fn epoch_text() -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(EPOCH)).to_string()
}

const MAX_LINKS: usize = 40;

#[derive(Clone)]
pub struct Tree {
    nodes: BTreeMap<ImagePath, Node>,
}

#[derive(Clone)]
pub struct Node {
    /// Hard links share one.
    pub inode: Arc<Inode>,
    pub supplier: Arc<Supplier>,
}

#[derive(Clone)]
pub struct Inode {
    pub kind: Kind,
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub xattrs: BTreeMap<String, Vec<u8>>,
}

#[derive(Clone)]
pub enum Kind {
    Folder,
    File(Content),
    Symlink(String),
    CharDevice(u32, u32),
    BlockDevice(u32, u32),
    Fifo,
}

pub struct Supplier {
    pub name: String,
    pub place: Option<Place>,
    pub kind: SupplierKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum SupplierKind {
    /// The image that the root starts from.
    Base,
    Package,
    /// Worked out by kimg from the rest of the tree.
    Derived,
    /// A `[[file]]` of the recipe with this rank.
    File(usize),
    Step,
    Other,
}

impl Supplier {
    pub fn new(name: impl Into<String>, place: Option<&Place>, kind: SupplierKind) -> Arc<Self> {
        Arc::new(Self { name: name.into(), place: place.cloned(), kind })
    }

    pub fn derived(what: &str) -> Arc<Self> {
        Self::new(format!("derived {what}"), None, SupplierKind::Derived)
    }

    pub fn is_the_recipe(&self) -> bool {
        !matches!(self.kind, SupplierKind::Base | SupplierKind::Package | SupplierKind::Derived)
    }
}

impl Inode {
    /// Owned by root.
    pub fn new(kind: Kind, mode: u16) -> Self {
        Self { kind, mode, uid: 0, gid: 0, xattrs: BTreeMap::new() }
    }

    pub fn folder() -> Self {
        Self::new(Kind::Folder, 0o755)
    }

    pub fn file(bytes: impl AsRef<[u8]>) -> Result<Self> {
        Ok(Self::holding(Content::new(bytes)?))
    }

    pub fn holding(content: Content) -> Self {
        Self::new(Kind::File(content), 0o644)
    }

    pub fn symlink(target: impl Into<String>) -> Self {
        Self::new(Kind::Symlink(target.into()), 0o777)
    }
}

impl Node {
    pub fn is_folder(&self) -> bool {
        matches!(self.inode.kind, Kind::Folder)
    }

    pub fn content(&self) -> Option<&Content> {
        if let Kind::File(content) = &self.inode.kind { Some(content) } else { None }
    }

    pub fn link(&self) -> Option<&str> {
        if let Kind::Symlink(target) = &self.inode.kind { Some(target) } else { None }
    }
}

impl Default for Tree {
    fn default() -> Self {
        let root = Node { inode: Arc::new(Inode::folder()), supplier: Supplier::derived("root") };
        Self { nodes: BTreeMap::from([(ImagePath::root(), root)]) }
    }
}

impl Tree {
    /// Each folder comes before what it holds.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&ImagePath, &Node)> {
        self.nodes.iter()
    }

    /// Each path, with the first one that names the same inode, if that is another.
    pub fn with_hard_links(&self) -> impl Iterator<Item = (&ImagePath, &Node, Option<&ImagePath>)> {
        let mut first_names = HashMap::new();
        self.iter().map(move |(path, node)| {
            let first = *first_names.entry(Arc::as_ptr(&node.inode).addr()).or_insert(path);
            (path, node, (first != path).then_some(first))
        })
    }

    /// Where `path` leads when every link is followed, as inside the image. It need not exist.
    pub fn resolve(&self, path: &str) -> Result<ImagePath> {
        self.resolve_checking(path, |_, _| Ok(()))
    }

    /// Like [`Self::resolve`], with `check` asked before each link is followed.
    fn resolve_checking(
        &self,
        path: &str,
        check: impl Fn(&ImagePath, &Node) -> Result<()>,
    ) -> Result<ImagePath> {
        if let Some((found, node)) = self.nodes.get_key_value(path)
            && node.link().is_none()
        {
            return Ok(found.clone());
        }
        let (mut at, mut links) = (ImagePath::root(), 0);
        let mut ahead: Vec<_> = path::names(path).rev().collect();
        while let Some(name) = ahead.pop() {
            let next =
                if name == ".." { at.parent().unwrap_or(at.clone()) } else { at.join(name)? };
            match self.nodes.get(&next).and_then(Node::link) {
                None => at = next,
                Some(target) => {
                    check(&next, &self.nodes[&next])?;
                    links += 1;
                    ensure!(links <= MAX_LINKS, "the links at {next} make a loop");
                    ahead.extend(path::names(target).rev());
                    at = if target.starts_with('/') { ImagePath::root() } else { at };
                }
            }
        }
        Ok(at)
    }

    /// Like [`Self::resolve`], but a link at the very end is not followed.
    pub fn locate(&self, path: &str) -> Result<ImagePath> {
        let (folder, name) = path.trim_end_matches('/').rsplit_once('/').unwrap_or(("", path));
        self.resolve(folder)?.join(name)
    }

    pub fn get(&self, path: &str) -> Option<&Node> {
        self.nodes.get(path).or_else(|| self.nodes.get(&self.locate(path).ok()?))
    }

    pub fn follow(&self, path: &str) -> Option<&Node> {
        self.nodes.get(&self.resolve(path).ok()?)
    }

    pub fn file(&self, path: &str) -> Option<&Content> {
        self.follow(path)?.content()
    }

    pub fn text(&self, path: &str) -> Result<Option<String>> {
        Ok(self.file(path).map(Content::text).transpose()?)
    }

    pub fn descendants(&self, folder: &str) -> impl Iterator<Item = (&ImagePath, &Node)> + use<'_> {
        let ranges = self.resolve(folder).into_iter().map(|folder| {
            let folder = folder.trim_end_matches('/');
            let (start, end) = (format!("{folder}/\0"), format!("{folder}0"));
            self.nodes.range::<str, _>((Included(&*start), Excluded(&*end)))
        });
        ranges.flatten()
    }

    pub fn children(&self, folder: &str) -> impl Iterator<Item = (&ImagePath, &Node)> + use<'_> {
        let real = self.resolve(folder).ok();
        self.descendants(folder).filter(move |(path, _)| path.ancestors().next() == real.as_deref())
    }

    /// Puts `inode` at `path`, in place of what is there. Missing folders on the way are made.
    pub fn put(
        &mut self,
        path: &str,
        inode: impl Into<Arc<Inode>>,
        supplier: &Arc<Supplier>,
    ) -> Result<()> {
        let (path, node) =
            (self.locate(path)?, Node { inode: inode.into(), supplier: supplier.clone() });
        ensure!(!path.is_root() || node.is_folder(), "{} makes / a file", supplier.name);
        if let Some(target) = node.link() {
            let is_valid = (1..4096).contains(&target.len()) && !target.contains('\0');
            ensure!(is_valid, "the link {path} has an empty or impossible target");
        }
        if let Some(parent) = path.parent() {
            match self.nodes.get(&parent) {
                None => self.put(&parent, Inode::folder(), supplier)?,
                Some(other) if !other.is_folder() => {
                    bail!(clash(&parent, &other.supplier, supplier))
                }
                Some(_) => {}
            }
        }
        if !node.is_folder() && self.nodes.get(&path).is_some_and(Node::is_folder) {
            self.remove(&path);
        }
        self.nodes.insert(path, node);
        Ok(())
    }

    /// Like [`Self::put`], unless the path is taken.
    pub fn put_new(&mut self, path: &str, inode: Inode, supplier: &Arc<Supplier>) -> Result<()> {
        if self.get(path).is_some() { Ok(()) } else { self.put(path, inode, supplier) }
    }

    /// Like [`Self::put`], unless the recipe supplies the path itself.
    pub fn put_derived(&mut self, path: &str, inode: Inode, what: &str) -> Result<()> {
        if self.get(path).is_some_and(|node| node.supplier.is_the_recipe()) {
            return Ok(());
        }
        self.put(path, inode, &Supplier::derived(what))
    }

    /// Like [`Self::put_derived`], for a setting that the base image's maker may have chosen.
    pub fn put_default(&mut self, path: &str, inode: Inode, what: &str) -> Result<()> {
        if self.is_from_base(path) { Ok(()) } else { self.put_derived(path, inode, what) }
    }

    pub fn is_from_base(&self, path: &str) -> bool {
        self.get(path).is_some_and(|node| node.supplier.kind == SupplierKind::Base)
    }

    /// A tree for each key, in their order, with the paths of that key and the folders above them.
    pub fn divide<'a, K: Ord>(
        &'a self,
        mut key: impl FnMut(&'a ImagePath, &'a Node) -> K,
    ) -> Vec<Self> {
        let mut parts = BTreeMap::<K, BTreeMap<_, _>>::new();
        for (path, node) in self.iter() {
            let nodes = parts.entry(key(path, node)).or_default();
            let folders = path.ancestors().take_while(|folder| !nodes.contains_key(*folder));
            let folders: Vec<_> = folders.filter_map(|it| self.nodes.get_key_value(it)).collect();
            let added = folders.into_iter().chain([(path, node)]);
            nodes.extend(added.map(|(path, node)| (path.clone(), node.clone())));
        }
        parts.into_values().map(|nodes| Self { nodes }).collect()
    }

    /// Changes the inode at `path`, if there is one, under all its names.
    pub fn edit(&mut self, path: &str, change: impl FnOnce(&mut Inode)) {
        let node = self.locate(path).ok().and_then(|path| self.nodes.get_mut(&path));
        let Some(Node { inode, .. }) = node else { return };
        let old = (Arc::strong_count(inode) > 1).then(|| inode.clone());
        change(Arc::make_mut(inode));
        if let Some(old) = old {
            let new = inode.clone();
            let links = self.nodes.values_mut().filter(|node| Arc::ptr_eq(&node.inode, &old));
            links.for_each(|node| node.inode = new.clone());
        }
    }

    /// Removes `path` and all that it holds.
    pub fn remove(&mut self, path: &str) {
        let Some(path) = self.locate(path).ok().filter(|path| !path.is_root()) else { return };
        if self.nodes.get(&path).is_some_and(Node::is_folder) {
            let held: Vec<_> = self.descendants(&path).map(|(path, _)| path.clone()).collect();
            held.iter().for_each(|path| drop(self.nodes.remove(path)));
        }
        self.nodes.remove(&path);
    }
}

fn clash(path: &ImagePath, first: &Supplier, second: &Supplier) -> Problem {
    Problem::new(format!("{path} comes from both {} and {}", first.name, second.name))
        .at(&first.place)
        .at(&second.place)
        .hint("give the entry that should win `replace = true`, or leave the path out of one")
}
