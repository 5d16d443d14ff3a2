//! One input of a tree, and where each of its entries belongs.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::{Supplier, SupplierKind};
use crate::content::{Entry, Pack};
use crate::lock::{self, Lock};
use crate::path::ImagePath;
use crate::problem::{Place, Problem};
use crate::recipe::{Archive, Body, File, ImageName, Located, Origin, Patterns};
use crate::store::Store;
use crate::unpack::local::{self, Listings};
use crate::unpack::{CONTROL, Input, Packaging};

pub struct Part<'a> {
    pub supplier: Arc<Supplier>,
    pub rule: Rule<'a>,
    /// None for text, links and empty folders; several for a large local folder.
    pub inputs: Vec<Input<'a>>,
    /// One for each input, once they are unpacked.
    pub packs: Vec<Pack>,
    removals: &'a Patterns<'a>,
}

pub enum Rule<'a> {
    Package(&'a lock::Package),
    Archive(&'a Located<Archive>, Patterns<'a>),
    File(&'a Located<File>),
    /// Everything, where it is.
    Whole,
    /// Everything, each pack over the one before.
    Layers,
}

/// Finds the bytes behind a recipe's entries.
#[derive(Clone, Copy)]
pub struct Planner<'a> {
    pub lock: &'a Lock,
    pub listings: &'a Listings,
    pub removals: &'a Patterns<'a>,
}

impl<'a> Planner<'a> {
    pub fn package(self, package: &'a lock::Package) -> Part<'a> {
        let supplier =
            Supplier::new(format!("package {}", package.name), None, SupplierKind::Package);
        let inputs = vec![Input::Download(package.sha256, Packaging::Debian)];
        self.part(supplier, Rule::Package(package), inputs)
    }

    pub fn archive(self, archive: &'a Located<Archive>) -> Result<Part<'a>> {
        let name = format!("archive {}", archive.name);
        let supplier = Supplier::new(name, Some(&archive.place), SupplierKind::Other);
        let rule = Rule::Archive(archive, Patterns::new(&archive.include)?);
        Ok(self.part(supplier, rule, self.inputs(&archive.from, Packaging::Archive)?))
    }

    pub fn file(self, file: &'a Located<File>) -> Result<Part<'a>> {
        let (name, inputs) = match &file.body {
            Body::From(origin) => (origin.to_string(), self.inputs(origin, Packaging::None)?),
            _ => (file.path.to_string(), Vec::new()),
        };
        let kind = SupplierKind::File(file.rank);
        let supplier = Supplier::new(format!("file {name}"), Some(&file.place), kind);
        Ok(self.part(supplier, Rule::File(file), inputs))
    }

    pub fn whole_archive(self, origin: &'a Origin, place: &Place) -> Result<Part<'a>> {
        let supplier = Supplier::new(format!("archive {origin}"), Some(place), SupplierKind::Other);
        Ok(self.part(supplier, Rule::Whole, self.inputs(origin, Packaging::Archive)?))
    }

    pub fn base(self, base: &Located<ImageName>) -> Result<Part<'a>> {
        let name = format!("base {}", base.value);
        let supplier = Supplier::new(name, Some(&base.place), SupplierKind::Base);
        let layers = self.image(base)?.layer.iter();
        let inputs = layers.map(|layer| Input::Download(layer.sha256, Packaging::Layer));
        Ok(self.part(supplier, Rule::Layers, inputs.collect()))
    }

    /// Its documents and layers as they are, in the order of [`lock::Image::pins`].
    pub fn blobs(self, image: &ImageName, place: &Place) -> Result<Part<'a>> {
        let supplier = Supplier::new(format!("image {image}"), Some(place), SupplierKind::Other);
        let pins = self.image(image)?.pins();
        let inputs = pins.map(|(_, pin)| Input::Download(pin.sha256, Packaging::None));
        Ok(self.part(supplier, Rule::Whole, inputs.collect()))
    }

    fn image(self, reference: &ImageName) -> Result<&'a lock::Image> {
        self.lock.image(reference).with_context(|| format!("the lock lacks {reference}"))
    }

    fn part(self, supplier: Arc<Supplier>, rule: Rule<'a>, inputs: Vec<Input<'a>>) -> Part<'a> {
        Part { supplier, rule, inputs, packs: Vec::new(), removals: self.removals }
    }

    fn inputs(self, origin: &'a Origin, packaging: Packaging) -> Result<Vec<Input<'a>>> {
        let unpinned = || format!("the lock lacks {origin}");
        Ok(match (origin, packaging) {
            (Origin::Url(download), _) => {
                let pin = self.lock.download(download).with_context(unpinned)?;
                vec![Input::Download(pin.sha256, packaging)]
            }
            (Origin::Conda(request), _) => {
                let pin = self.lock.conda(request).with_context(unpinned)?;
                vec![Input::Download(pin.sha256, Packaging::Conda)]
            }
            (Origin::Source(source), Packaging::None) => {
                local::runs(self.listings.get(source)).map(Input::Local).collect()
            }
            (Origin::Source(source), _) => vec![Input::LocalArchive(&self.listings.get(source)[0])],
        })
    }
}

impl Part<'_> {
    pub fn rank(&self) -> usize {
        match &self.rule {
            Rule::Package(_) | Rule::Whole | Rule::Layers => 0,
            Rule::Archive(archive, _) => archive.rank,
            Rule::File(file) => file.rank,
        }
    }

    /// Whether it takes paths from the other entries of its recipe, and so comes after them.
    pub fn replaces(&self) -> bool {
        match &self.rule {
            Rule::Package(_) | Rule::Whole | Rule::Layers => false,
            Rule::Archive(archive, _) => archive.replace,
            Rule::File(file) => file.replace,
        }
    }

    /// Where `entry` belongs, if anywhere, and whether the recipe wants it there.
    pub fn target(&self, entry: &Entry) -> Result<Option<(ImagePath, bool)>> {
        let path = &entry.path;
        let (target, is_included) = match &self.rule {
            Rule::Whole | Rule::Layers => return Ok(Some((path.clone(), true))),
            Rule::Package(_) if path.is_within(CONTROL) => return Ok(None),
            Rule::Package(_) => (path.clone(), true),
            Rule::File(file) => (file.path.join(path)?, true),
            Rule::Archive(archive, include) => {
                let is_index = matches!(archive.from, Origin::Conda(_)) && path.is_within("/info");
                let Some(rest) = entry.strip(archive.strip).filter(|_| !is_index) else {
                    return Ok(None);
                };
                let is_included =
                    archive.include.is_empty() || include.matches(&format!("/{rest}"));
                (archive.into.join(rest)?, is_included)
            }
        };
        // A path that a recipe names outright is removed only by a later one.
        let is_named = matches!(self.rule, Rule::File(_)) && path.is_root();
        let is_removed = self.removals.remove(&target, self.rank() + usize::from(is_named));
        Ok(Some((target, is_included && !is_removed)))
    }

    pub fn unpack(&self, input: &Input, store: &Store) -> Result<Pack> {
        let is_wanted = |entry: &Entry| match self.target(entry) {
            Ok(Some((_, is_wanted))) => is_wanted,
            // A package's control files are in no image, but they are read.
            Ok(None) => matches!(self.rule, Rule::Package(_)),
            Err(_reported_when_placed) => false,
        };
        input.pack(store, &is_wanted).map_err(|error| self.blame(error))
    }

    /// Makes `error` point at this part.
    pub fn blame(&self, mut error: anyhow::Error) -> anyhow::Error {
        let Supplier { name, place, .. } = &*self.supplier;
        match error.downcast_mut::<Problem>() {
            Some(problem) => {
                problem.default_place(place.as_ref());
                error
            }
            None => {
                let problem = Problem::new(format!("cannot take in {name}")).at(place);
                error.context(problem.hint("mend or replace that input"))
            }
        }
    }
}
