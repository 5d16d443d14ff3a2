//! A pack holds one input, unpacked: its files' chunks, then a sealed index, then that index's
//! offset.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::{Backing, Content, Role, Stored, encode, probe, sealed};
use crate::digest::Digest;
use crate::path::ImagePath;
use crate::problem::Problem;

const MAX_ENTRIES: usize = 2_000_000;

/// One member of an archive, with the path that it has there.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub path: ImagePath,
    /// Whether the archive spelled it with a leading `./`, which `strip` counts as tar does.
    pub has_dot: bool,
    pub kind: EntryKind,
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub xattrs: BTreeMap<String, Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
pub enum EntryKind {
    Folder,
    /// Without contents if no image wanted them when the pack was made.
    File(Option<Arc<Stored>>),
    Symlink(String),
    HardLink(ImagePath),
    CharDevice(u32, u32),
    BlockDevice(u32, u32),
    Fifo,
}

impl Entry {
    /// Owned by root.
    pub fn new(path: ImagePath, kind: EntryKind, mode: u16) -> Self {
        Self { path, has_dot: false, kind, mode, uid: 0, gid: 0, xattrs: BTreeMap::new() }
    }

    /// Its path without the first `count` names, if anything is left.
    pub fn strip(&self, count: usize) -> Option<&str> {
        self.path.strip(count.saturating_sub(self.has_dot.into()))
    }
}

/// Whether an extended attribute means something on a node, unlike SELinux labels and macOS's own.
pub fn is_kept_xattr(name: &str) -> bool {
    ["user.", "trusted.", "security.capability", "system.posix_acl_"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}

pub struct Pack {
    pub entries: Vec<Entry>,
    backing: Arc<Backing>,
}

impl Pack {
    /// The pack at `path`, unless there is none or its index is damaged.
    pub fn open(path: &Path, key: &Digest) -> Result<Option<Self>> {
        let mut file = match fs_err::File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?.into_file(),
        };
        let entries = read_index(&mut file).ok().and_then(|index| sealed::open(&index, key));
        let backing = Arc::new(Backing::Pack(file, path.to_owned()));
        Ok(entries.map(|entries| Self { entries, backing }))
    }

    pub fn content(&self, entry: &Entry) -> Option<Content> {
        let EntryKind::File(Some(stored)) = &entry.kind else { return None };
        Some(Content { stored: stored.clone(), backing: self.backing.clone() })
    }

    pub fn contents(&self) -> impl Iterator<Item = (&ImagePath, Content)> {
        self.entries.iter().filter_map(|entry| Some((&entry.path, self.content(entry)?)))
    }

    pub fn is_whole(&self) -> bool {
        self.contents()
            .all(|(_, file)| file.chunks().iter().all(|it| file.stored_bytes(it).is_ok()))
    }
}

fn read_index(file: &mut std::fs::File) -> io::Result<Vec<u8>> {
    const MAX_INDEX: u64 = 1 << 30;
    let end = file.seek(SeekFrom::End(-8))?;
    let mut start = [0; 8];
    file.read_exact(&mut start)?;
    let start = file.seek(SeekFrom::Start(u64::from_le_bytes(start)))?;
    let mut index = Vec::new();
    file.take(end.saturating_sub(start).min(MAX_INDEX)).read_to_end(&mut index)?;
    Ok(index)
}

pub struct PackWriter<'a> {
    file: BufWriter<NamedTempFile>,
    /// The same file, for reading back what was just written.
    backing: Arc<Backing>,
    len: u64,
    entries: Vec<Entry>,
    is_wanted: &'a dyn Fn(&Entry) -> bool,
}

impl<'a> PackWriter<'a> {
    pub fn new(file: NamedTempFile, is_wanted: &'a dyn Fn(&Entry) -> bool) -> Result<Self> {
        let backing = Arc::new(Backing::Pack(file.as_file().try_clone()?, file.path().to_owned()));
        let file = BufWriter::with_capacity(super::CHUNK, file);
        Ok(Self { file, backing, len: 0, entries: Vec::new(), is_wanted })
    }

    /// Adds `entry`. `contents` is read if it is a file, and wanted.
    pub fn add(&mut self, mut entry: Entry, contents: impl Read) -> Result<()> {
        if self.entries.len() == MAX_ENTRIES {
            bail!(Problem::new(format!("it has over {MAX_ENTRIES} entries")).hint("split it"));
        }
        if (self.is_wanted)(&entry)
            && let EntryKind::File(slot) = &mut entry.kind
        {
            let stored = encode::encode(contents, &mut self.file, self.len)?;
            self.len += stored.chunks.iter().map(|it| u64::from(it.stored_len)).sum::<u64>();
            self.file.flush()?;
            let stored = probe::probed(stored, &self.backing, &entry.path)?;
            // The lints would refuse the image anyway, but by then the store would hold a copy.
            if matches!(stored.role, Role::Secret) {
                bail!(Role::secret_problem(entry.path.relative()));
            }
            *slot = Some(stored);
        }
        self.entries.push(entry);
        Ok(())
    }

    pub fn finish(mut self, path: &Path, key: &Digest) -> Result<Pack> {
        self.file.write_all(&sealed::seal(&self.entries, key)?)?;
        self.file.write_all(&self.len.to_le_bytes())?;
        let file = self.file.into_inner().map_err(io::IntoInnerError::into_error)?.persist(path)?;
        Ok(Pack { entries: self.entries, backing: Arc::new(Backing::Pack(file, path.to_owned())) })
    }
}
