//! Brings a lock up to date with its recipe, moving as few pins as it can.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::apt::Request;
use super::fetch::{IF_TRUSTED, WrongHash, cannot_fetch};
use super::{Sources, apt_sources, checksums, conda};
use crate::digest::Digest;
use crate::lock::{self, Lock, PackageSet};
use crate::problem::{Place, Problem, nearest};
use crate::recipe::{
    Contents, Download, Image, ImageName, LocalPath, Located, Origin, PackageSpec, WebUrl, builtin,
};
use crate::store::Shelf;
use crate::web::{self, CONNECTIONS, Expected};
use crate::{parallel, progress};

/// Which pins may change.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Locking {
    Frozen,
    /// Those that the recipe has outgrown.
    #[default]
    AsNeeded,
    /// Also the package, URL, file, image, add-on or step of this name.
    Update(String),
    UpdateAll,
}

impl Locking {
    pub fn updates(&self, name: &str) -> bool {
        matches!(self, Self::UpdateAll) || matches!(self, Self::Update(chosen) if chosen == name)
    }

    /// By its name, however shortened, or by the last part of its repository.
    pub(super) fn updates_image(&self, image: &ImageName) -> bool {
        let is_it = |name: &String| ImageName::try_from(name.clone()).is_ok_and(|it| it == *image);
        matches!(self, Self::Update(chosen) if is_it(chosen))
            || [image.repository(), image.last_name()].into_iter().any(|name| self.updates(name))
    }

    /// Refuses, if frozen, to go on and mend the lock's `flaw`.
    pub fn permit(&self, flaw: impl std::fmt::Display, place: Option<&Place>) -> Result<()> {
        if *self == Self::Frozen {
            let hint = "run `kimg lock` on the recipe, and commit the lock";
            bail!(Problem::new(format!("the lock is stale: {flaw}")).at(place).hint(hint));
        }
        Ok(())
    }

    fn check_name(&self, lock: &Lock) -> Result<()> {
        let Self::Update(name) = self else { return Ok(()) };
        let packages =
            lock.debian.iter().flat_map(|set| &set.package).map(|it| it.name.to_string());
        let names: Vec<_> = packages
            .chain(lock.conda.iter().map(|pin| pin.request.name().to_owned()))
            .chain(lock.download.iter().flat_map(|pin| [pin.url.to_string(), pin.url.file_name()]))
            .chain(lock.image.iter().map(|pin| pin.reference.to_string()))
            .chain(lock.addon.iter().map(|pin| pin.name.clone()))
            .chain(lock.step.iter().map(|pin| pin.name.clone()))
            .collect();
        if !names.contains(name) && !lock.image.iter().any(|it| self.updates_image(&it.reference)) {
            let hint = match nearest(name, names.iter().map(String::as_str)) {
                Some(likely) => format!("did you mean `{likely}`?"),
                None => {
                    "name a package, a URL, a URL's file, an image, an add-on or a step".to_owned()
                }
            };
            bail!(Problem::new(format!("the lock pins nothing named `{name}`")).hint(hint));
        }
        Ok(())
    }
}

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

    fn pin_packages(
        &self,
        image: Option<&ImageName>,
        contents: &Contents,
        old: &Lock,
        locking: &Locking,
    ) -> Result<Option<PackageSet>> {
        let debian = &self.recipe.debian;
        let wanted = Request {
            packages: contents.packages.iter().map(|package| &package.value).collect(),
            essential: debian.essential && image.is_none(),
            omit: if image.is_none() { debian.omit.iter().collect() } else { BTreeSet::new() },
        };
        if wanted.packages.is_empty() && !wanted.essential {
            return Ok(None);
        }
        let suites = (&debian.suite, &debian.components, debian.security, debian.updates);
        let request = Digest::of_value(&(self.recipe.arch, suites, &debian.repositories, &wanted));

        let old = old.packages(image);
        let pinned = old.map_or(&[][..], |old| &old.package);
        let keep: Vec<_> = pinned.iter().filter(|pin| !locking.updates(&pin.name)).collect();
        if old.is_some_and(|old| old.request == request) && keep.len() == pinned.len() {
            return Ok(old.cloned());
        }
        let is_new = |name: &str| pinned.iter().all(|pin| &*pin.name != name);
        let new = contents.packages.iter().find(|package| is_new(package.name()));
        locking.permit("the recipe asks for other Debian packages", new.map(|it| &it.place))?;
        self.need_network("lock the Debian packages")?;

        let package = self.apt()?.resolve(&wanted, &keep).map_err(|error| {
            let words = error.to_string().replace('\'', " ");
            let is_named = |name| words.split_whitespace().any(|word| word == name);
            let culprit = contents.packages.iter().find(|package| is_named(package.name()));
            let problem = Problem::new("apt cannot install these packages");
            let hint = "check the name and version; `kimg lock --update` lets other pins move";
            error.context(problem.at(culprit.map(|package| &package.place)).hint(hint))
        })?;
        let snapshot = match old {
            Some(old) if old.package == package => old.snapshot.clone(),
            _ => apt_sources::now()?,
        };
        Ok(Some(PackageSet { image: image.cloned(), request, snapshot, package }))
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

    /// Stores whatever `url` holds.
    pub(super) fn fetch_unpinned(
        &self,
        url: &WebUrl,
        place: &Place,
        afresh: bool,
    ) -> Result<Digest> {
        let name = url.as_str();
        self.unpinned(name, afresh, |partial| {
            let expected = Expected { name, sha256: None, max_size: None };
            let digest = self.ask_mirrors(name, place, |url| {
                web::download(expected, partial, |headers| self.network.web.get(url, headers))
            })?;
            self.store.admit(partial, &digest).map(|()| digest)
        })
    }

    /// The download that `name` stands for, which `fetch` stores by way of a given file. Unless
    /// `afresh`, what any recipe last got for that name will do.
    pub(super) fn unpinned(
        &self,
        name: &str,
        afresh: bool,
        fetch: impl FnOnce(&Path) -> Result<Digest>,
    ) -> Result<Digest> {
        let key = Digest::of_value(&("url", name));
        let _claim = self.store.claim(&key)?;
        let known = self.store.recall(&key).filter(|digest| !afresh && self.store.has(digest));
        if let Some(digest) = known {
            return Ok(digest);
        }
        self.need_network(format_args!("lock {name}"))?;
        let digest = fetch(&self.store.path(Shelf::Partial, &key))?;
        self.store.remember(&key, &digest).map(|()| digest)
    }
}
