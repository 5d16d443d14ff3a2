//! Writes a build's outputs, all or none, and knows when they need not be written again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Project;
use super::folder::Folder;
use crate::digest::Digest;
use crate::format::disk::{self, Disk};
use crate::format::pxe::{self, Part};
use crate::recipe::Format;
use crate::store::Stamp;
use crate::tree::{Assembly, Tree};
use crate::{format, parallel, progress};

pub const LISTING: &str = ".files.jsonl";
pub const SUMS: &str = "SHA256SUMS";

#[derive(Serialize, Deserialize)]
pub struct Output {
    pub name: String,
    pub sha256: Digest,
}

/// What a recipe's outputs in a folder were last built from, and how they were left.
#[derive(Serialize, Deserialize)]
struct Receipt {
    inputs: Digest,
    formats: BTreeSet<Format>,
    outputs: Vec<(Output, Stamp)>,
    /// Other formats, from earlier builds of the same inputs.
    others: Files,
}

type Files = BTreeMap<String, Stamp>;

impl Receipt {
    fn files(self) -> Files {
        let outputs = self.outputs.into_iter().map(|(output, stamp)| (output.name, stamp));
        self.others.into_iter().chain(outputs).collect()
    }
}

/// One file of a build.
#[derive(Clone, Copy)]
enum Product {
    Image(Format),
    Netboot(Part),
    Sbom,
    Listing,
}

impl Format {
    /// Of its one file, or of its first.
    pub fn file_name(self, image: &str) -> String {
        let suffix = match self {
            Self::Raw => "raw",
            Self::Qcow2 => "qcow2",
            Self::Gce => "gce.tar.gz",
            Self::Iso => "iso",
            Self::Update => "update",
            Self::Oci => "oci.tar",
            Self::Rootfs => "rootfs.tar",
            Self::Pxe => return Product::Netboot(Part::Script).file_name(image),
        };
        format!("{image}.{suffix}")
    }

    fn products(self, root: &Tree) -> Vec<Product> {
        match self {
            Self::Pxe => Part::of(root).map(Product::Netboot).collect(),
            _ => vec![Product::Image(self)],
        }
    }
}

impl Product {
    fn file_name(self, image: &str) -> String {
        match self {
            Self::Image(format) => format.file_name(image),
            Self::Netboot(part) => format!("{}/{}", pxe::FOLDER, part.name()),
            Self::Sbom => format!("{image}.spdx.json"),
            Self::Listing => format!("{image}{LISTING}"),
        }
    }
}

impl Project {
    pub fn build(&mut self, formats: &BTreeSet<Format>, folder: &Path) -> Result<Vec<Output>> {
        let folder = Folder::open(folder)?;
        let listings = self.listings(Some(&folder.path))?;
        let key =
            Digest::of_value(&(folder.path.as_os_str().as_encoded_bytes(), &self.recipe.name));
        let last: Option<Receipt> = self.store.recall(&key);
        let is_true = |receipt: &Receipt| {
            let mut outputs = receipt.outputs.iter();
            (receipt.inputs, &receipt.formats) == (self.inputs(&listings), formats)
                && outputs.all(|(output, stamp)| folder.has(&output.name, stamp))
        };
        let receipt = match last {
            Some(receipt) if is_true(&receipt) => {
                progress::note("nothing has changed");
                receipt
            }
            last => {
                let (last_inputs, mut earlier) =
                    last.map_or_else(Default::default, |it| (Some(it.inputs), it.files()));
                earlier.retain(|name, stamp| folder.has(name, stamp));
                let receipt = self.with_assembly(&listings, |project, assembly| {
                    let inputs = project.inputs(&listings);
                    // An older image beside this build's SBOM and sums would pass for this one.
                    let (others, outdated): (Files, Files) =
                        earlier.clone().into_iter().partition(|_| last_inputs == Some(inputs));
                    let outputs = project.write(assembly, formats, &folder, &outdated)?;
                    Ok(Receipt { inputs, formats: formats.clone(), outputs, others })
                })?;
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
        outdated: &Files,
    ) -> Result<Vec<(Output, Stamp)>> {
        let Self { recipe, lock, .. } = self;
        let root = &assembly.root;
        // The first product that needs the disk writes it, and the others wait.
        let written = Mutex::new(None);
        let disk = || {
            let mut written = written.lock().expect("no panic under the lock");
            if written.is_none() {
                let raw = Format::Raw.file_name(&recipe.name);
                *written = Some(Arc::new(folder.draft(&raw, |it| disk::write(root, recipe, it))?));
            }
            anyhow::Ok(written.clone().expect("it has just been written"))
        };
        let images = formats.iter().flat_map(|format| format.products(root));
        let products = images.chain([Product::Sbom, Product::Listing]);
        let mut outputs = parallel::map(products, rayon::current_num_threads(), |product| {
            let name = product.file_name(&recipe.name);
            let draft = |write: &dyn Fn(&File) -> Result<()>| folder.draft(&name, write);
            let from_disk = |write: &dyn Fn(&Disk, &File) -> Result<()>| {
                disk().and_then(|disk| draft(&|file| write(&disk, file)))
            };
            match product {
                Product::Image(Format::Raw) => disk().map(drop),
                Product::Image(Format::Qcow2) => from_disk(&format::qcow2::write),
                Product::Image(Format::Gce) => from_disk(&format::gce::write),
                Product::Image(Format::Iso) => from_disk(&format::iso::write),
                Product::Image(Format::Update) => {
                    let baked =
                        || assembly.images.iter().map(|(name, _)| name.to_string()).collect();
                    from_disk(&|disk, file| format::update::write(disk, baked(), file))
                }
                Product::Image(Format::Pxe) => unreachable!("its parts are the products"),
                Product::Netboot(part) => from_disk(&|disk, file| part.write(disk, root, file)),
                Product::Image(Format::Oci) => {
                    draft(&|file| format::oci::write(root, recipe, file))
                }
                Product::Image(Format::Rootfs) => draft(&|file| format::write_rootfs(root, file)),
                Product::Sbom => draft(&|file| format::spdx::write(assembly, recipe, lock, file)),
                Product::Listing => draft(&|file| format::write_listing(root, file)),
            }?;
            folder.seal(name)
        })?;
        // The folder may also hold other formats, and other recipes' outputs.
        let mut sums = read_sums(&folder.path).unwrap_or_default();
        sums.retain(|name, _| folder.stamp(name).is_ok() && !outdated.contains_key(name));
        sums.extend(outputs.iter().map(|output| (output.name.clone(), output.sha256)));
        let sums: String =
            sums.iter().map(|(name, sha256)| format!("{sha256}  {name}\n")).collect();
        folder.draft(SUMS, |mut file| Ok(file.write_all(sums.as_bytes())?))?;
        outputs.push(folder.seal(SUMS.to_owned())?);
        let outputs = folder.commit(outputs)?;
        let is_renewed = |name: &String| outputs.iter().any(|(output, _)| output.name == *name);
        for name in outdated.keys().filter(|name| !is_renewed(name)) {
            fs_err::remove_file(folder.path.join(name))?;
            progress::note(format_args!("removed {name}, which was built from other inputs"));
        }
        Ok(outputs)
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
