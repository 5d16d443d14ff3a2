//! Writes a build's outputs, all or none, and knows when they need not be written again.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err::File;
use serde::{Deserialize, Serialize};

use super::Project;
use crate::digest::Digest;
use crate::recipe::Format;
use crate::store::Stamp;
use crate::tree::Assembly;
use crate::{format, parallel, progress};

pub const LISTING: &str = ".files.jsonl";
pub const SUMS: &str = "SHA256SUMS";
const PARTIAL: &str = ".kimg-partial";

#[derive(Serialize, Deserialize)]
pub struct Output {
    pub name: String,
    pub sha256: Digest,
}

/// What a folder was last built from, and how its files were left.
#[derive(Serialize, Deserialize)]
struct Receipt {
    inputs: Digest,
    outputs: Vec<(Output, Stamp)>,
}

#[derive(Clone, Copy)]
enum Product {
    Image(Format),
    Sbom,
    Listing,
}

impl Format {
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Raw => ".raw",
            Self::Oci => ".oci.tar",
            Self::Rootfs => ".rootfs.tar",
        }
    }
}

impl Project {
    pub fn build(&mut self, formats: &BTreeSet<Format>, folder: &Path) -> Result<Vec<Output>> {
        let folder = Folder::open(folder)?;
        let listings = self.listings(Some(&folder.path))?;
        let key = Digest::cache_key(&("outputs", folder.path.as_os_str().as_encoded_bytes()));
        let inputs = |project: &Self| Digest::of_value(&(project.inputs(&listings), formats));
        let is_true = |receipt: &Receipt| {
            let mut outputs = receipt.outputs.iter();
            receipt.inputs == inputs(self)
                && outputs.all(|(output, stamp)| folder.stamp(&output.name).ok() == Some(*stamp))
        };
        let receipt = match self.store.recall(&key).filter(is_true) {
            Some(receipt) => {
                progress::note("nothing has changed");
                receipt
            }
            None => {
                let write =
                    |project: &Self, assembly: &_| project.write(assembly, formats, &folder);
                let outputs = self.with_assembly(&listings, write)?;
                let receipt = Receipt { inputs: inputs(self), outputs };
                self.store.remember(&key, &receipt)?;
                self.store.register(&self.recipe.lock_path, "build")?;
                receipt
            }
        };
        Ok(receipt.outputs.into_iter().map(|(output, _)| output).collect())
    }

    fn write(
        &self,
        assembly: &Assembly,
        formats: &BTreeSet<Format>,
        folder: &Folder,
    ) -> Result<Vec<(Output, Stamp)>> {
        let Self { recipe, lock, .. } = self;
        let root = &assembly.root;
        let products =
            formats.iter().copied().map(Product::Image).chain([Product::Sbom, Product::Listing]);
        let mut outputs = parallel::map(products, rayon::current_num_threads(), |product| {
            let suffix = match product {
                Product::Image(format) => format.suffix(),
                Product::Sbom => ".spdx.json",
                Product::Listing => LISTING,
            };
            folder.stage(format!("{}{suffix}", recipe.name), |file| match product {
                Product::Image(Format::Raw) => format::disk::write(root, recipe, file),
                Product::Image(Format::Oci) => format::oci::write(root, recipe, file),
                Product::Image(Format::Rootfs) => format::write_rootfs(root, file),
                Product::Sbom => format::spdx::write(assembly, recipe, lock, file),
                Product::Listing => format::write_listing(root, file),
            })
        })?;
        // The folder may also hold other formats, and other recipes' outputs.
        let mut sums = read_sums(&folder.path).unwrap_or_default();
        sums.retain(|name, _| folder.stamp(name).is_ok());
        sums.extend(outputs.iter().map(|output| (output.name.clone(), output.sha256)));
        let sums: String =
            sums.iter().map(|(name, sha256)| format!("{sha256}  {name}\n")).collect();
        outputs
            .push(folder.stage(SUMS.to_owned(), |mut file| Ok(file.write_all(sums.as_bytes())?))?);
        folder.commit(outputs)
    }
}

/// The hash of each output in `folder`, by name.
pub fn read_sums(folder: &Path) -> Result<BTreeMap<String, Digest>> {
    let line = |line: &str| {
        let (sha256, name) = line.split_once("  ").context("SHA256SUMS is malformed")?;
        Ok((name.to_owned(), sha256.parse()?))
    };
    fs_err::read_to_string(folder.join(SUMS))?.lines().map(line).collect()
}

/// The output folder, which one build at a time writes to.
struct Folder {
    path: PathBuf,
    handle: File,
}

impl Folder {
    fn open(path: &Path) -> Result<Self> {
        fs_err::create_dir_all(path)?;
        let handle = File::open(path)?;
        handle.file().lock()?;
        Ok(Self { path: fs_err::canonicalize(path)?, handle })
    }

    fn stamp(&self, name: &str) -> Result<Stamp> {
        Ok(Stamp::of(&fs_err::symlink_metadata(self.path.join(name))?))
    }

    fn partial(&self, name: &str) -> PathBuf {
        self.path.join(format!(".{name}{PARTIAL}"))
    }

    fn stage(
        &self,
        name: String,
        write: impl FnOnce(&std::fs::File) -> Result<()>,
    ) -> Result<Output> {
        let path = self.partial(&name);
        let mut options = fs_err::OpenOptions::new();
        let file = options.read(true).write(true).create(true).truncate(true).open(&path)?;
        let attempt = || {
            write(file.file())?;
            std::thread::scope(|scope| {
                let synced = scope.spawn(|| file.file().sync_all());
                let sha256 = Digest::of_file(&path)?;
                synced.join().expect("syncing does not panic")?;
                anyhow::Ok(sha256)
            })
        };
        let failed = || format!("cannot write {}", self.path.join(&name).display());
        Ok(Output { sha256: attempt().with_context(failed)?, name })
    }

    fn commit(&self, outputs: Vec<Output>) -> Result<Vec<(Output, Stamp)>> {
        // While the old files are open, a rename need not wait for their blocks to be freed, so
        // the folder is a mix of two builds for only an instant.
        let _old: Vec<_> = outputs.iter().map(|it| File::open(self.path.join(&it.name))).collect();
        for Output { name, .. } in &outputs {
            fs_err::rename(self.partial(name), self.path.join(name))?;
        }
        self.handle.sync_all()?;
        let stamped = outputs.into_iter().map(|output| {
            let stamp = self.stamp(&output.name)?;
            stamp.settle();
            Ok((output, stamp))
        });
        stamped.collect()
    }
}

impl Drop for Folder {
    /// Also clears away what a killed build left.
    fn drop(&mut self) {
        for entry in fs_err::read_dir(&self.path).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().ends_with(PARTIAL) {
                let _the_next_build_tries_again = fs_err::remove_file(entry.path());
            }
        }
    }
}
