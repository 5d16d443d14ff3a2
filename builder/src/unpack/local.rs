//! Lists the local files that a recipe names. Of a file, only its contents and whether it is
//! executable count, as in git. One that is private keeps that mode, so that it can be refused.

use std::collections::BTreeMap;
use std::io::{self, Cursor};
use std::iter::successors;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use serde::Serialize;
use walkdir::{DirEntry, WalkDir};
use xxhash_rust::xxh3::xxh3_64;

use super::ReadSeek;
use crate::content::{Entry, EntryKind, PackWriter};
use crate::path::ImagePath;
use crate::problem::Problem;
use crate::recipe::{LocalPath, Origin, Recipe, builtin};
use crate::store::Stamp;

const MAX_READ: u64 = 64 << 20;

/// The members of each `source`. The first, `/`, is the file or folder itself.
#[derive(Serialize)]
pub struct Listings(BTreeMap<LocalPath, Vec<Member>>);

#[derive(Serialize)]
pub struct Member {
    path: ImagePath,
    kind: Kind,
}

#[derive(Serialize)]
enum Kind {
    Folder,
    Symlink(String),
    File {
        #[serde(skip)]
        file: PathBuf,
        stamp: Stamp,
        mode: u16,
    },
    Builtin {
        name: String,
        #[serde(skip)]
        bytes: &'static [u8],
    },
}

impl Listings {
    /// `written` are the folders that the build writes to, which it must not also read.
    pub fn of(recipe: &Recipe, written: &[PathBuf]) -> Result<Self> {
        let mut listings = BTreeMap::new();
        for (origin, place) in recipe.origins() {
            let Origin::Source(source) = origin else { continue };
            let members = list(recipe, source, written);
            let problem = || {
                let hint = "check the path, which starts at the recipe that names it";
                Problem::new(format!("cannot take in {source}")).at(place).hint(hint)
            };
            listings.insert(source.clone(), members.with_context(problem)?);
        }
        Ok(Self(listings))
    }

    pub fn get(&self, source: &LocalPath) -> &[Member] {
        &self.0[source]
    }
}

/// Whole, for a source that is small.
pub fn read_files(
    recipe: &Recipe,
    source: &LocalPath,
    is_wanted: fn(&ImagePath) -> bool,
) -> Result<Vec<(ImagePath, Vec<u8>)>> {
    let (mut files, mut total) = (Vec::new(), 0);
    for member in list(recipe, source, &[])?.into_iter().filter(|it| is_wanted(&it.path)) {
        total += member.size();
        ensure!(total <= MAX_READ, "{source} is over 64 MiB");
        match member.kind {
            Kind::Folder => {}
            Kind::Symlink(_) => bail!("{source}{} is a link: put a copy there", member.path),
            Kind::File { file, .. } => files.push((member.path, fs_err::read(file)?)),
            Kind::Builtin { bytes, .. } => files.push((member.path, bytes.into())),
        }
    }
    // A copy of a built-in folder is listed in another order.
    files.sort();
    Ok(files)
}

fn list(recipe: &Recipe, source: &LocalPath, written: &[PathBuf]) -> Result<Vec<Member>> {
    match recipe.home.locate(source)? {
        LocalPath::Disk(path) => list_disk(&path, written),
        LocalPath::Builtin(name) => list_builtin(&name),
    }
}

fn list_builtin(name: &str) -> Result<Vec<Member>> {
    let mut members = BTreeMap::new();
    for (rest, bytes) in builtin::under(name) {
        let path = ImagePath::new(rest)?;
        // As a copy on disk would have them.
        members.extend(successors(path.parent(), ImagePath::parent).map(|it| (it, Kind::Folder)));
        members.insert(path, Kind::Builtin { name: name.to_owned(), bytes });
    }
    ensure!(!members.is_empty(), "kimg carries no such file");
    Ok(members.into_iter().map(|(path, kind)| Member { path, kind }).collect())
}

fn list_disk(source: &Path, written: &[PathBuf]) -> Result<Vec<Member>> {
    let source = &fs_err::canonicalize(source)?;
    if let Some(inner) = written.iter().find(|folder| folder.starts_with(source)) {
        bail!("it holds {}, where this build writes", inner.display());
    }
    // Where even the folder is private, that is a umask's doing, and says nothing of any one file.
    let folder = fs_err::metadata(source.parent().filter(|_| source.is_file()).unwrap_or(source))?;
    let is_shared = |it: &std::fs::Metadata| it.mode() & 0o044 != 0;
    let member = |entry: Result<DirEntry, walkdir::Error>| {
        let entry = entry?;
        let (file, metadata) = (entry.path(), fs_err::symlink_metadata(entry.path())?);
        let not_text = || format!("{} has a name that is not UTF-8", file.display());
        let kind = if metadata.is_dir() {
            Kind::Folder
        } else if metadata.is_symlink() {
            Kind::Symlink(fs_err::read_link(file)?.to_str().with_context(not_text)?.to_owned())
        } else {
            ensure!(metadata.is_file(), "{} is a device, pipe or socket", file.display());
            let mode = if metadata.mode() & 0o100 == 0 { 0o644 } else { 0o755 };
            let is_private = is_shared(&folder) && !is_shared(&metadata);
            let (stamp, mode) =
                (Stamp::of(&metadata), if is_private { mode & 0o700 } else { mode });
            Kind::File { file: file.to_owned(), stamp, mode }
        };
        let path = ImagePath::new(file.strip_prefix(source)?.to_str().with_context(not_text)?)?;
        Ok(Member { path, kind })
    };
    // Siblings' paths differ only in their names, and are far cheaper to compare.
    let walk = WalkDir::new(source).sort_by(|a, b| a.path().as_os_str().cmp(b.path().as_os_str()));
    let entries = Vec::from_iter(walk.into_iter().filter_entry(|it| it.file_name() != ".git"));
    entries.into_par_iter().map(member).collect()
}

/// Divides a folder into runs of a few megabytes, to be cached one by one. Each cut depends on the
/// file before it alone, so an edit leaves the other runs as they were.
pub fn runs(members: &[Member]) -> impl Iterator<Item = &[Member]> {
    const RUN: u64 = 4 << 20;
    const LEAST_WEIGHT: u64 = RUN / 1024;
    members.chunk_by(|last, next| {
        let weight = last.size().max(LEAST_WEIGHT).next_power_of_two();
        xxh3_64(last.path.as_bytes()) % RUN >= weight && next.size() < RUN
    })
}

impl Member {
    pub fn size(&self) -> u64 {
        match &self.kind {
            Kind::File { stamp, .. } => stamp.size,
            Kind::Builtin { bytes, .. } => bytes.len() as u64,
            Kind::Folder | Kind::Symlink(_) => 0,
        }
    }

    /// Hands `consume` the very contents that the stamp stands for.
    pub(super) fn read(&self, consume: impl FnOnce(&mut dyn ReadSeek) -> Result<()>) -> Result<()> {
        match &self.kind {
            Kind::Builtin { bytes, .. } => consume(&mut Cursor::new(*bytes)),
            Kind::File { file: path, stamp, .. } => {
                stamp.settle();
                let mut file = fs_err::File::open(path)?.into_file();
                consume(&mut file)?;
                let is_unchanged = Stamp::of(&file.metadata()?) == *stamp;
                let cause = || format!("{} changed during the build", path.display());
                ensure!(is_unchanged, Problem::new(cause()).hint("build again"));
                Ok(())
            }
            Kind::Folder | Kind::Symlink(_) => bail!("it is a folder, which [[file]] takes"),
        }
    }

    pub(super) fn add_to(&self, pack: &mut PackWriter) -> Result<()> {
        let entry = |kind, mode| Entry::new(self.path.clone(), kind, mode);
        match &self.kind {
            Kind::Folder => pack.add(entry(EntryKind::Folder, 0o755), io::empty()),
            Kind::Symlink(to) => {
                pack.add(entry(EntryKind::Symlink(to.clone()), 0o777), io::empty())
            }
            kind => {
                let mode = if let Kind::File { mode, .. } = kind { *mode } else { 0o644 };
                self.read(|file| pack.add(entry(EntryKind::File(None), mode), file))
            }
        }
    }
}
