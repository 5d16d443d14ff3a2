//! Brings a lock up to date with its recipe, moving as few pins as it can.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

use super::fetch::{IF_TRUSTED, WrongHash, cannot_fetch};
use super::{Sources, checksums, conda};
use crate::digest::Digest;
use crate::lock::{self, Lock, Locking};
use crate::problem::{Place, Problem};
use crate::recipe::{Download, Image, LocalPath, Located, Origin, PackageSpec, WebUrl, builtin};
use crate::web::CONNECTIONS;
use crate::{parallel, progress};

impl Sources<'_> {
    /// Pins all but the steps, which keep their old pins until they run. Also gives the images that
    /// only add-ons name.
    pub fn resolve(&self, old: &Lock, locking: &Locking) -> Result<(Lock, Vec<Located<Image>>)> {
        locking.check_name(old)?;
        // Stated versions are judged at once, and those of packages once they are known.
        self.recipe.versions.check(|_| None)?;
        let mut lock = Lock::default();
        if self.recipe.has_steps() {
            lock.step.clone_from(&old.step);
        }
        for (image, contents) in self.recipe.trees() {
            lock.debian.extend(self.pin_packages(image, contents, old, locking)?);
        }
        self.recipe.versions.check(|name| lock.version_of(name))?;

        let mut downloads = Vec::new();
        for (origin, place) in self.recipe.origins() {
            match origin {
                Origin::Url(download) => downloads.push((download, place)),
                Origin::Conda(request) if lock.conda(request).is_none() => {
                    lock.conda.insert(self.pin_conda(request, place, old, locking)?);
                }
                Origin::Source(LocalPath::Builtin(name)) if name == builtin::AGENT => {
                    lock.agent = Some(self.recipe.home.agent_digest()?);
                    if lock.agent != old.agent {
                        locking.permit("it does not pin the agent of this kimg", None)?;
                    }
                }
                Origin::Conda(_) | Origin::Source(_) => {}
            }
        }
        let pin = |(download, place)| self.pin_download(download, place, old, locking);
        lock.download.extend(parallel::map(downloads, CONNECTIONS, pin)?);
        let found = self.pin_addons(&mut lock, old, locking)?;
        let pin = |(image, place)| self.pin_image(image, place, old, locking);
        let references: BTreeMap<_, _> = self
            .recipe
            .references()
            .chain(found.iter().map(|it| (&it.value.name, &it.place)))
            .collect();
        lock.image.extend(parallel::map(references, CONNECTIONS, pin)?);
        if let Some(change) = old.changes_to(&lock).first() {
            locking.permit(format_args!("it and the recipe differ on {}", change.name), None)?;
        }
        Ok((lock, found))
    }

    fn pin_conda(
        &self,
        request: &PackageSpec,
        place: &Place,
        old: &Lock,
        locking: &Locking,
    ) -> Result<lock::Conda> {
        let platform = self.recipe.arch.names().conda;
        let pin = old.conda(request).filter(|pin| pin.platform == platform);
        if let Some(pin) = pin.filter(|_| !locking.updates(request.name())) {
            return Ok(pin.clone());
        }
        locking.permit(format_args!("it lacks {request}"), Some(place))?;
        self.need_network(format_args!("lock {request}"))?;
        progress::note(format_args!("resolving {request}"));
        conda::resolve(self.store, request, platform).with_context(|| {
            let hint =
                format!("`micromamba search -c conda-forge {}` lists versions", request.name());
            Problem::new(format!("cannot resolve {request}")).at(place).hint(hint)
        })
    }

    fn pin_download(
        &self,
        download: &Download,
        place: &Place,
        old: &Lock,
        locking: &Locking,
    ) -> Result<lock::Download> {
        let Download { url, sha256, checksums } = download;
        let afresh = locking.updates(url.as_str()) || locking.updates(&url.file_name());
        if let Some(pin) = old.download(download).filter(|_| !afresh) {
            return Ok(pin.clone());
        }
        locking.permit(format_args!("it lacks {url} with this hash"), Some(place))?;
        let sha256 = match (sha256, checksums) {
            (Some(sha256), _) => {
                // A new version under the old hash would be served from the store, unnoticed.
                if old.download.iter().any(|pin| pin.sha256 == *sha256 && pin.url != *url) {
                    let found = self.fetch_unpinned(url, place, afresh)?;
                    if found != *sha256 {
                        let error = WrongHash { found, pinned: *sha256 }.error(IF_TRUSTED);
                        return Err(cannot_fetch(url.as_str()).at(place).around(error));
                    }
                }
                *sha256
            }
            (None, None) => self.fetch_unpinned(url, place, afresh)?,
            (None, Some(list)) => self.listed_hash(url, list, place, afresh)?,
        };
        Ok(lock::Download { url: url.clone(), checksums: checksums.clone(), sha256 })
    }

    fn listed_hash(
        &self,
        url: &WebUrl,
        list: &WebUrl,
        place: &Place,
        afresh: bool,
    ) -> Result<Digest> {
        let digest = self.fetch_unpinned(list, place, afresh)?;
        let text = std::io::read_to_string(self.store.open_download(&digest)?).unwrap_or_default();
        match checksums::find(&text, &url.decoded_path()) {
            Some(sha256) => Ok(sha256),
            // The list may have grown since it was stored.
            None if !afresh && !self.offline => self.listed_hash(url, list, place, true),
            None => {
                let cause = format!("{list} has no single SHA-256 hash for {}", url.file_name());
                bail!(Problem::new(cause).at(place).hint("check both URLs, or give `sha256`"))
            }
        }
    }
}
