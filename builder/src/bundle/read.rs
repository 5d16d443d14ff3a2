//! Reads a bundle, trusting its hashes and nothing else of it.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use super::{DOWNLOADS, FILES, HEAD, Head, LOCK, VERSION};
use crate::digest::{Digest, FINGERPRINT};
use crate::lock::Lock;
use crate::problem::Problem;
use crate::progress;
use crate::recipe::{Home, Recipe};
use crate::store::Store;

const MAX_HEAD: u64 = 16 << 20;

pub struct Bundle {
    path: PathBuf,
    head: Head,
    /// Its files, unpacked.
    folder: TempDir,
    /// A copy of its lock that outlasts it.
    pub lock_path: PathBuf,
}

impl Bundle {
    pub fn open(path: &Path, store: &Store) -> Result<Self> {
        let mut tar = tar::Archive::new(fs_err::File::open(path)?);
        let mut open = || {
            let mut members = tar.entries()?;
            let mut next = |name: &str| {
                let member = members.next().and_then(Result::ok);
                let member = member.filter(|it| *it.path_bytes() == *name.as_bytes());
                member.with_context(|| format!("it lacks {name}"))
            };
            let head = read_head(next(HEAD)?)?;
            let files = checked_copy(next(FILES)?, &head.files_sha256, store).context(FILES)?;
            let folder = store.scratch_folder()?;
            tar::Archive::new(io::BufReader::new(files.reopen()?)).unpack(folder.path())?;
            anyhow::Ok(Self { path: path.to_owned(), head, folder, lock_path: PathBuf::new() })
        };
        let bundle = open().map_err(|error| unusable(path).around(error))?;
        Ok(Self { lock_path: store.keep_lock(&fs_err::read(bundle.file(LOCK)?)?)?, ..bundle })
    }

    /// What its recipe was called.
    pub fn recipe_name(&self) -> &Path {
        Path::new(&self.head.recipe)
    }

    pub fn recipe(&self) -> Result<Recipe> {
        if self.head.kimg != FINGERPRINT {
            progress::note("another kimg made this bundle, so this one may build other bytes");
        }
        let copies = self.head.files.iter().map(|(name, it)| Ok((name.clone(), self.file(it)?)));
        let home = Home::Copies(copies.collect::<Result<BTreeMap<_, _>>>()?);
        let recipe = Recipe::load_from(self.recipe_name(), home)?;
        Ok(Recipe { lock_path: self.lock_path.clone(), ..recipe })
    }

    /// A name or a link must not draw this machine's own files into an image.
    fn file(&self, name: &str) -> Result<PathBuf> {
        let folder = fs_err::canonicalize(self.folder.path())?;
        let path =
            fs_err::canonicalize(folder.join(name)).ok().filter(|it| it.starts_with(&folder));
        path.with_context(|| format!("it lacks {name}")).context(unusable(&self.path))
    }

    /// Copies to the store what `lock` pins and the store lacks, as far as the bundle has it.
    pub fn stock(&self, store: &Store, lock: &Lock) -> Result<()> {
        let mut missing: HashSet<_> = lock.digests().filter(|it| !store.has(it)).collect();
        let mut tar = tar::Archive::new(fs_err::File::open(&self.path)?);
        let mut stock = || {
            for member in tar.entries_with_seek()? {
                let member = member?;
                let name = String::from_utf8_lossy(&member.path_bytes()).into_owned();
                let digest = name.strip_prefix(DOWNLOADS).and_then(|hex| hex.parse().ok());
                if let Some(digest) = digest.filter(|digest| missing.remove(digest)) {
                    store.admit(
                        checked_copy(member, &digest, store).context(name)?.path(),
                        &digest,
                    )?;
                }
            }
            anyhow::Ok(())
        };
        stock().map_err(|error| unusable(&self.path).around(error))
    }
}

fn read_head(member: impl Read) -> Result<Head> {
    let head: Value = serde_json::from_str(&io::read_to_string(member.take(MAX_HEAD))?)?;
    if head["version"] != VERSION {
        let cause = format!("it is of version {}; this kimg reads {VERSION}", head["version"]);
        bail!(Problem::new(cause).hint("upgrade kimg"));
    }
    Ok(serde_json::from_value(head)?)
}

fn checked_copy(
    mut member: tar::Entry<impl Read>,
    expected: &Digest,
    store: &Store,
) -> Result<NamedTempFile> {
    // A sparse member could be of any size.
    ensure!(member.header().entry_type().is_file(), "it is not a plain file");
    let copy = store.scratch_file()?;
    let mut out = BufWriter::with_capacity(1 << 20, copy.as_file());
    io::copy(&mut member, &mut out)?;
    out.flush()?;
    drop(out);
    ensure!(Digest::of_file(copy.path())? == *expected, "it is damaged or cut short");
    Ok(copy)
}

fn unusable(path: &Path) -> Problem {
    Problem::new(format!("cannot use the bundle {}", path.display()))
        .hint("copy it again, or make it anew with `kimg bundle`")
}
