//! Puts what a lock pins into the store: each download once, and only after checking it.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use reqwest::blocking::Response;
use reqwest::header::HeaderMap;

use super::images::Piece;
use super::{Sources, conda};
use crate::digest::Digest;
use crate::lock::{self, Lock, PackageSet, Pin};
use crate::problem::{Place, Problem};
use crate::recipe::{Origin, WebUrl};
use crate::store::Shelf;
use crate::web::{self, CONNECTIONS, Expected, Failure};
use crate::{parallel, progress};

const LATELY: Duration = Duration::from_secs(3600);

pub(super) const IF_TRUSTED: &str =
    "if you trust these bytes, correct `sha256`; without one, run `kimg lock --update`";

enum Job<'a> {
    Debian(&'a [PackageSet]),
    Other(&'a Origin, &'a Place),
    Image(Piece<'a>),
}

impl Sources<'_> {
    pub fn fetch(&self, lock: &Lock) -> Result<()> {
        self.fetch_cached(lock);
        let others = self.recipe.origins().map(|(origin, place)| Job::Other(origin, place));
        let images = self.image_pieces(lock).into_iter().map(Job::Image);
        let jobs = std::iter::once(Job::Debian(&lock.debian)).chain(others).chain(images);
        parallel::map(jobs, CONNECTIONS, |job| match job {
            Job::Debian(sets) => sets.iter().try_for_each(|set| self.fetch_packages(set)),
            Job::Other(Origin::Source(_), _) => Ok(()),
            Job::Other(origin, place) => self.fetch_origin(origin, place, lock).map(drop),
            Job::Image(piece) => self.fetch_piece(piece),
        })?;
        self.fetch_addons(lock)?;
        self.check_images(lock)
    }

    pub(super) fn fetch_origin(
        &self,
        origin: &Origin,
        place: &Place,
        lock: &Lock,
    ) -> Result<Digest> {
        let fetched = match origin {
            Origin::Conda(request) => lock.conda(request).map(|it| self.fetch_conda(it, place)),
            Origin::Url(download) => {
                lock.download(download).map(|it| self.fetch_url(&it.pin(), place))
            }
            Origin::Source(_) => None,
        };
        fetched
            .transpose()?
            .and(lock.of_origin(origin))
            .with_context(|| format!("{origin} is not a download"))
    }

    /// Runs `download` unless the store has `pin`, or gets it from a concurrent build.
    pub(super) fn once(&self, pin: &Pin, download: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.store.has(&pin.sha256) {
            return Ok(());
        }
        self.need_network_for(pin)?;
        let _claim = self.store.claim(&pin.sha256)?;
        if self.store.has(&pin.sha256) { Ok(()) } else { download() }
    }

    pub(super) fn need_network_for(&self, Pin { name, sha256, .. }: &Pin) -> Result<()> {
        self.need_network(format_args!("fetch {name} (sha256 {sha256})"))
    }

    pub(super) fn fetch_url(&self, pin: &Pin, place: &Place) -> Result<()> {
        self.once(pin, || {
            self.ask_mirrors(&pin.name, place, |url| {
                self.download(pin, IF_TRUSTED, |headers| self.network.web.get(url, headers))
            })
        })
    }

    pub(super) fn ask_mirrors<T>(
        &self,
        url: &str,
        place: &Place,
        ask: impl Fn(&str) -> Result<T>,
    ) -> Result<T> {
        self.network
            .site
            .mirrors
            .try_each(url, ask)
            .map_err(|it| cannot_fetch(url).at(place).around(it))
    }

    /// Stores what `request` gets if it is `pin`. If it is not, `hint` says what to do.
    pub(super) fn download(
        &self,
        pin: &Pin,
        hint: &str,
        request: impl Fn(HeaderMap) -> Result<Response, Failure>,
    ) -> Result<()> {
        let partial = self.store.path(Shelf::Partial, &pin.sha256);
        let expected =
            Expected { name: &pin.name, sha256: Some(pin.sha256), max_size: pin.max_size };
        self.admit(&partial, web::download(expected, &partial, request)?, pin.sha256, hint)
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
    /// `afresh`, what any recipe got for that name will do, if that was lately or kimg is offline.
    pub(super) fn unpinned(
        &self,
        name: &str,
        afresh: bool,
        fetch: impl FnOnce(&Path) -> Result<Digest>,
    ) -> Result<Digest> {
        let key = Digest::of_value(&("url", name));
        let _claim = self.store.claim(&key)?;
        let learned = self.store.path(Shelf::Notes, &key).metadata().and_then(|it| it.modified());
        let is_recent = learned.is_ok_and(|at| at.elapsed().is_ok_and(|age| age < LATELY));
        let known = self.store.recall(&key).filter(|_| !afresh && (is_recent || self.offline));
        if let Some(digest) = known.filter(|digest| self.store.has(digest)) {
            return Ok(digest);
        }
        self.need_network(format_args!("lock {name}"))?;
        let digest = fetch(&self.store.path(Shelf::Partial, &key))?;
        self.store.remember(&key, &digest).map(|()| digest)
    }

    fn fetch_conda(&self, package: &lock::Conda, place: &Place) -> Result<()> {
        let pin = package.pin();
        let fetch = || {
            let _bar = progress::bar(format!("fetching {}", pin.name), package.size);
            let folder = self.store.scratch_folder()?;
            let file = conda::download(self.store, package, folder.path())?;
            self.admit(&file, Digest::of_file(&file)?, pin.sha256, IF_TRUSTED)
        };
        self.once(&pin, || fetch().map_err(|it| cannot_fetch(&pin.name).at(place).around(it)))
    }

    fn admit(&self, file: &Path, found: Digest, pinned: Digest, hint: &str) -> Result<()> {
        if found != pinned {
            fs_err::remove_file(file)?;
            return Err(WrongHash { found, pinned }.error(hint));
        }
        self.store.admit(file, &pinned)
    }
}

pub(super) fn cannot_fetch(name: &str) -> Problem {
    Problem::new(format!("cannot fetch {name}"))
        .hint("check the address and the network; running the command again resumes")
}

#[derive(Debug)]
pub(super) struct WrongHash {
    pub found: Digest,
    pub pinned: Digest,
}

impl WrongHash {
    pub fn error(self, hint: &str) -> anyhow::Error {
        anyhow!(self).context(Problem::new("it has the wrong hash").hint(hint))
    }
}

impl fmt::Display for WrongHash {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "\nexpected {}\n   found {}", self.pinned, self.found)
    }
}
