//! Hands a recipe on: as a bundle, as an image in a registry, or as downloads in a cache.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use super::Project;
use crate::digest::Digest;
use crate::problem::Problem;
use crate::recipe::{Format, Repository};
use crate::registry::{Blob, Delivery};
use crate::store::Shelf;
use crate::web::CONNECTIONS;
use crate::{bundle, format, oci, parallel};

const DOWNLOADS_TYPE: &str = "application/vnd.kimg.downloads.v1";

#[derive(Serialize)]
pub struct Pushed {
    /// With its tag and digest.
    pub reference: String,
    pub uploaded: Tally,
    pub mounted: Tally,
    pub present: Tally,
}

#[derive(Serialize)]
pub struct Tally {
    pub blobs: usize,
    pub bytes: u64,
}

impl Project {
    /// The trees are put together first, so that a bundle that cannot build is found on this side.
    pub fn bundle(&mut self, file: &Path) -> Result<()> {
        let listings = self.listings(std::path::absolute(file)?.parent())?;
        self.with_assembly(&listings, |it, _| bundle::write(it.assembler(&listings), file))
    }

    /// Builds the OCI image into `folder` first. `from` may already have some of its layers.
    pub fn push_image(
        &mut self,
        folder: &Path,
        (to, tag): &(Repository, String),
        from: Option<&Repository>,
    ) -> Result<Pushed> {
        self.build(&BTreeSet::from([Format::Oci]), folder)?;
        let file = folder.join(Format::Oci.file_name(&self.recipe.name));
        let (manifest, places) = format::oci::read_back(&file)?;
        let blobs = places.into_iter().map(|(digest, range)| Blob {
            digest,
            file: file.clone(),
            offset: range.start,
            size: range.end - range.start,
        });
        self.push(&Vec::from_iter(blobs), &manifest, to, tag, from)
    }

    /// A manifest lists the downloads, since a registry collects blobs that none refers to.
    pub fn push_downloads(&mut self, to: &Repository) -> Result<Pushed> {
        self.take_steps()?;
        let blobs = self.mending(|project| {
            project.fetch()?;
            let Self { store, lock, .. } = &*project;
            let config = store.add(oci::EMPTY.as_bytes())?;
            let blob = |digest| {
                let size = store.open_download(&digest)?.metadata()?.len();
                Ok(Blob { digest, file: store.path(Shelf::Downloads, &digest), offset: 0, size })
            };
            let digests = [config].into_iter().chain(BTreeSet::from_iter(lock.digests()));
            parallel::map(digests, rayon::current_num_threads(), blob)
        })?;
        let manifest =
            oci::artifact(DOWNLOADS_TYPE, blobs[1..].iter().map(|it| (it.digest, it.size)));
        let tag = format!("{:.100}-{}", &*self.recipe.name, Digest::of(&manifest).short());
        self.push(&blobs, manifest.as_bytes(), to, &tag, None)
    }

    fn push(
        &self,
        blobs: &[Blob],
        manifest: &[u8],
        to: &Repository,
        tag: &str,
        from: Option<&Repository>,
    ) -> Result<Pushed> {
        let push = || {
            let remote = self.network.open(to)?;
            let deliveries = parallel::map(blobs, CONNECTIONS, |blob| {
                let key = Digest::of_value(&("pushed", &to.host, blob.digest));
                let last_seen = from.map(|it| it.path.clone()).or(self.store.recall(&key));
                let delivery = remote.push_blob(blob, last_seen.as_deref())?;
                self.store.remember(&key, &to.path).map(|()| delivery)
            })?;
            remote.push_manifest(tag, manifest).map(|()| deliveries)
        };
        let deliveries = push().map_err(|error| {
            let hint =
                "check the name and the network; running the command again sends only the rest";
            Problem::new(format!("cannot push to {to}")).hint(hint).around(error)
        })?;
        self.store.register(&self.recipe.lock_path, &format!("push {to}"))?;

        let tally = |wanted| {
            let these = || blobs.iter().zip(&deliveries).filter(move |(_, it)| **it == wanted);
            Tally { blobs: these().count(), bytes: these().map(|(blob, _)| blob.size).sum() }
        };
        Ok(Pushed {
            reference: format!("{}/{}:{tag}@{}", to.host, to.path, Digest::of(manifest).prefixed()),
            uploaded: tally(Delivery::Uploaded),
            mounted: tally(Delivery::Mounted),
            present: tally(Delivery::Present),
        })
    }
}
