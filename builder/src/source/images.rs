//! Pins and fetches the images that registries hold.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Result, ensure};

use super::Sources;
use super::fetch::cannot_fetch;
use crate::digest::Digest;
use crate::lock::{self, Lock, Locking};
use crate::oci::{self, Kind, MAX_DOCUMENT};
use crate::problem::{Place, Problem};
use crate::progress;
use crate::recipe::ImageName;
use crate::registry::Remote;

/// A manifest, config or layer, with one of the images that have it.
pub(super) struct Piece<'a> {
    image: &'a ImageName,
    place: &'a Place,
    kind: Kind,
    pin: lock::Pin,
}

impl Sources<'_> {
    pub(super) fn pin_image(
        &self,
        image: &ImageName,
        place: &Place,
        old: &Lock,
        locking: &Locking,
    ) -> Result<lock::Image> {
        let afresh = locking.updates_image(image);
        if let Some(pin) = old.image(image).filter(|pin| pin.arch == self.recipe.arch && !afresh) {
            return Ok(pin.clone());
        }
        locking.permit(format_args!("it lacks {image}"), Some(place))?;
        let top = image.digest().map_or_else(|| self.follow_tag(image, afresh), Ok);
        top.and_then(|top| self.read_image(image, top)).map_err(|error| {
            let hint = "check the image's name and tag, and the network";
            Problem::new(format!("cannot lock {image}")).at(place).hint(hint).around(error)
        })
    }

    pub(super) fn follow_tag(&self, image: &ImageName, afresh: bool) -> Result<Digest> {
        self.unpinned(image, afresh, |_| {
            progress::note(format_args!("resolving {image}"));
            let tag = image.tag().unwrap_or_default();
            self.store.add(&self.ask_registries(image, |remote| remote.tagged(tag))?)
        })
    }

    /// Follows `top` to the recipe's platform, through documents that stay in the store.
    fn read_image(&self, image: &ImageName, top: Digest) -> Result<lock::Image> {
        let arch = self.recipe.arch;
        let read = |kind, sha256: &Digest| {
            self.pull(image, kind, &lock::Pin::document(image, *sha256))?;
            let mut bytes = Vec::new();
            self.store.open_download(sha256)?.take(MAX_DOCUMENT).read_to_end(&mut bytes)?;
            Ok(bytes)
        };
        let oci::Image { index, manifest, config, layers } = oci::Image::select(top, arch, read)?;
        let layer = layers.iter().map(|it| lock::Layer { size: it.size, sha256: it.digest });
        let layer = layer.collect();
        Ok(lock::Image { reference: image.clone(), arch, index, manifest, config, layer })
    }

    /// Each once, and the largest first, so that none is left to finish alone.
    pub(super) fn image_pieces<'a>(&'a self, lock: &'a Lock) -> Vec<Piece<'a>> {
        let mut pieces = BTreeMap::new();
        for (image, place) in self.recipe.references() {
            for (kind, pin) in lock.image(image).into_iter().flat_map(lock::Image::pins) {
                pieces.entry(pin.sha256).or_insert(Piece { image, place, kind, pin });
            }
        }
        let mut pieces: Vec<_> = pieces.into_values().collect();
        pieces.sort_by_key(|piece| Reverse(piece.pin.max_size));
        pieces
    }

    pub(super) fn fetch_piece(&self, Piece { image, place, kind, pin }: Piece) -> Result<()> {
        self.pull(image, kind, &pin).map_err(|error| cannot_fetch(image).at(place).around(error))
    }

    /// A lock that was merged by hand could pair one image's digest with another's layers.
    pub(super) fn check_images(&self, lock: &Lock) -> Result<()> {
        for pin in &lock.image {
            let image = &pin.reference;
            let top = image.digest().unwrap_or(pin.top());
            ensure!(
                self.read_image(image, top)? == *pin,
                Problem::new(format!("the lock's entry for {image} disagrees with its manifest"))
                    .hint(format!("run `kimg lock --update {image}`"))
            );
        }
        Ok(())
    }

    pub(super) fn pull(&self, image: &ImageName, kind: Kind, pin: &lock::Pin) -> Result<()> {
        self.once(pin, || {
            self.ask_registries(image, |remote| self.download_from(remote, kind, pin))
        })
    }

    pub(super) fn download_from(&self, remote: &Remote, kind: Kind, pin: &lock::Pin) -> Result<()> {
        let hint = "the registry's copy is damaged: tell its operator, or use another mirror";
        self.download(pin, hint, |headers| remote.get(kind, &pin.sha256.prefixed(), headers))
    }

    fn ask_registries<T>(
        &self,
        image: &ImageName,
        ask: impl Fn(&Remote) -> Result<T>,
    ) -> Result<T> {
        self.network.site.mirrors.try_each(image.repository(), |repository| {
            ask(&self.network.open(&repository.parse()?)?)
        })
    }
}
