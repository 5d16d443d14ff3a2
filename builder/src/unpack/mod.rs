//! Turns inputs into packs, in one streaming pass each, and finds the packs made before.

mod allowance;
mod archive;
pub mod local;
mod tar;

use std::collections::HashSet;
use std::io::{BufReader, Cursor, Read, Seek, SeekFrom};

use anyhow::Result;
pub use archive::CONTROL;
use serde::Serialize;

use self::allowance::Allowance;
use crate::content::{Entry, EntryKind, Pack, PackWriter, decompressed};
use crate::digest::Digest;
use crate::path::ImagePath;
use crate::store::{Shelf, Store};

/// Bytes on their way into an image.
#[derive(Clone, Copy, Serialize)]
pub enum Input<'a> {
    Download(Digest, Packaging),
    LocalArchive(&'a local::Member),
    /// A local file, or a part of a local folder.
    Local(&'a [local::Member]),
}

#[derive(Clone, Copy, Serialize)]
pub enum Packaging {
    /// One file, whose entry is `/`.
    None,
    Archive,
    Conda,
    Debian,
    /// Of an image.
    Layer,
}

impl Input<'_> {
    /// Roughly how much work it is to unpack.
    pub fn size(&self, store: &Store) -> u64 {
        match self {
            Self::Download(digest, _) => {
                store.path(Shelf::Downloads, digest).metadata().map_or(0, |file| file.len())
            }
            Self::LocalArchive(member) => member.size(),
            Self::Local(members) => members.iter().map(local::Member::size).sum(),
        }
    }

    pub fn pack(&self, store: &Store, is_wanted: &dyn Fn(&Entry) -> bool) -> Result<Pack> {
        pack(store, &Digest::cache_key(self), is_wanted, |pack| match *self {
            Self::Download(digest, packaging) => {
                read(store.open_download(&digest)?, packaging, pack)
            }
            Self::LocalArchive(member) => member.read(|file| read(file, Packaging::Archive, pack)),
            Self::Local(members) => members.iter().try_for_each(|member| member.add_to(pack)),
        })
    }
}

pub trait ReadSeek: Read + Seek {}
impl ReadSeek for std::fs::File {}
impl ReadSeek for Cursor<&[u8]> {}
impl ReadSeek for &mut dyn ReadSeek {}

fn read(mut file: impl ReadSeek, packaging: Packaging, pack: &mut PackWriter) -> Result<()> {
    let allowance = &Allowance::for_archive_of(file.seek(SeekFrom::End(0))?);
    file.rewind()?;
    let file = BufReader::with_capacity(128 << 10, file);
    match packaging {
        Packaging::None => add_single_file(pack, file),
        Packaging::Archive => archive::read(file, allowance, pack),
        Packaging::Conda => archive::read_conda(file, allowance, pack),
        Packaging::Debian => archive::read_deb(file, allowance, pack),
        // Its digest shows that it is whole, and some tools write no end mark.
        Packaging::Layer => tar::read(decompressed(file)?, &ImagePath::root(), allowance, pack),
    }
}

pub fn add_single_file(pack: &mut PackWriter, contents: impl Read) -> Result<()> {
    pack.add(Entry::new(ImagePath::root(), EntryKind::File(None), 0o644), contents)
}

/// The pack `key`, with the contents of every wanted file. What no image wants is never
/// compressed, so a pack is made again, by `fill`, only when a file becomes wanted.
pub fn pack(
    store: &Store,
    key: &Digest,
    is_wanted: &dyn Fn(&Entry) -> bool,
    fill: impl Fn(&mut PackWriter) -> Result<()>,
) -> Result<Pack> {
    let path = store.path(Shelf::Packs, key);
    let _claim = store.claim(key)?;
    let mut known = Pack::open(&path, key)?;
    loop {
        let mut required = HashSet::new();
        if let Some(pack) = known {
            required.extend(lacking(&pack, is_wanted).cloned());
            if required.is_empty() {
                return Ok(pack);
            }
            // Other recipes want these, and would otherwise take turns with this one.
            required.extend(pack.contents().map(|(path, _)| path.clone()));
        }
        let is_wanted = |entry: &Entry| required.contains(&entry.path) || is_wanted(entry);
        let mut writer = PackWriter::new(store.scratch_file()?, &is_wanted)?;
        fill(&mut writer)?;
        known = Some(writer.finish(&path, key)?);
    }
}

/// Files without contents that are wanted, under their own name or as a hard link's target.
fn lacking<'a>(
    pack: &'a Pack,
    is_wanted: &dyn Fn(&Entry) -> bool,
) -> impl Iterator<Item = &'a ImagePath> {
    let linked = pack.entries.iter().filter_map(|entry| match &entry.kind {
        EntryKind::HardLink(target) if is_wanted(entry) => Some(target),
        _ => None,
    });
    let linked: HashSet<_> = linked.collect();
    let empty = pack.entries.iter().filter(|entry| matches!(entry.kind, EntryKind::File(None)));
    empty.filter(move |it| linked.contains(&it.path) || is_wanted(it)).map(|it| &it.path)
}
