//! Recipes: what an image holds, with `extends` followed and variables filled in.

mod addon;
pub mod builtin;
mod home;
mod image_name;
mod inputs;
mod load;
mod located;
mod merge;
mod patterns;
mod settings;
mod values;
mod vars;
mod versions;

use std::collections::BTreeSet;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

pub use addon::{Addon, AddonSource, Chart, Patch};
pub use home::Home;
pub use image_name::{DOCKER_HUB, ImageName, Repository};
pub use inputs::*;
pub use located::{LocalPath, Located};
pub use merge::Written;
pub use patterns::{Pattern, Patterns};
use serde::Serialize;
pub use settings::*;
pub use values::*;
use versions::Versions;

use crate::digest::Digest;
use crate::problem::{Document, Place};

pub struct Recipe {
    pub home: Home,
    /// Its own text, then that of each recipe that it extends, under each path that leads there.
    pub documents: Vec<(LocalPath, Arc<Document>)>,
    pub lock_path: PathBuf,
    /// Covers the text of every recipe that it extends.
    pub text_digest: Digest,
    /// That of its own entries: see [`Located::rank`].
    pub rank: usize,
    pub meaning: Meaning,
}

/// What a recipe says, however it was written or divided.
#[derive(Debug, Serialize)]
pub struct Meaning {
    pub name: Name,
    pub arch: Arch,
    pub formats: BTreeSet<Format>,
    pub slot_size: Option<Located<Size>>,
    pub base: Option<Located<ImageName>>,
    pub debian: Debian,
    #[serde(flatten)]
    pub root: Contents,
    pub images: Vec<Located<Image>>,
    /// Each comes after those that it waits for.
    pub addons: Vec<Located<Addon>>,
    pub helm: Option<Located<Archive>>,
    pub steps: Vec<Located<Step>>,
    pub users: Vec<Located<User>>,
    pub services: Services,
    pub kernel: Kernel,
    pub allowed_by_lints: Vec<Located<Pattern>>,
    pub versions: Versions,
}

impl Deref for Recipe {
    type Target = Meaning;

    fn deref(&self) -> &Meaning {
        &self.meaning
    }
}

impl Meaning {
    pub fn has_steps(&self) -> bool {
        !self.steps.is_empty() || self.debian.scripts.values().any(Script::is_run)
    }

    /// The root, then each assembled image with its name.
    pub fn trees(&self) -> impl Iterator<Item = (Option<&ImageName>, &Contents)> {
        let assembled = self.images.iter().filter_map(|image| match &image.body {
            ImageBody::Assembled(contents, _) => Some((Some(&image.value.name), contents)),
            ImageBody::Archive(_) | ImageBody::Ref(_) => None,
        });
        std::iter::once((None, &self.root)).chain(assembled)
    }

    /// The images that come from registries.
    pub fn references(&self) -> impl Iterator<Item = (&ImageName, &Place)> {
        let baked = self.images.iter().filter_map(|image| match &image.value.body {
            ImageBody::Ref(reference) => Some((reference, &image.place)),
            ImageBody::Archive(_) | ImageBody::Assembled(..) => None,
        });
        self.base.iter().map(|base| (&base.value, &base.place)).chain(baked)
    }

    /// Every input but those and the Debian packages.
    pub fn origins(&self) -> impl Iterator<Item = (&Origin, &Place)> {
        let of_trees = self.trees().flat_map(|(_, contents)| {
            let archives = contents.archives.iter().map(|it| (&it.value.from, &it.place));
            archives.chain(contents.files.iter().filter_map(|file| match &file.value.body {
                Body::From(origin) => Some((origin, &file.place)),
                _ => None,
            }))
        });
        let addons = self.addons.iter().filter_map(|it| Some((it.value.origin()?, &it.place)));
        let helm = self.helm.iter().filter(|_| self.addons.iter().any(|it| it.is_chart()));
        let of_addons = addons.chain(helm.map(|it| (&it.value.from, &it.place)));
        of_trees.chain(of_addons).chain(self.images.iter().filter_map(|image| {
            match &image.value.body {
                ImageBody::Archive(origin) => Some((origin, &image.place)),
                ImageBody::Assembled(..) | ImageBody::Ref(_) => None,
            }
        }))
    }
}
