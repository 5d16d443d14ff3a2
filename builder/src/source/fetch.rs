//! Puts what a lock pins into the store: each download once, and only after checking it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use reqwest::blocking::Response;
use reqwest::header::HeaderMap;

use super::apt::Apt;
use super::apt_sources::Mirrors;
use super::images::Piece;
use super::{Sources, conda};
use crate::digest::Digest;
use crate::lock::{self, Lock, Package, PackageSet, Pin};
use crate::problem::{Place, Problem};
use crate::recipe::Origin;
use crate::store::Shelf;
use crate::web::{self, CONNECTIONS, Expected, Failure};
use crate::{parallel, progress};

/// apt fetches one file at a time from each host, so several run side by side, each on a batch.
const APT_PROCESSES: usize = 4;
const APT_BATCH_BYTES: u64 = 16 << 20;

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

    fn need_network_for(&self, Pin { name, sha256, .. }: &Pin) -> Result<()> {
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

    fn fetch_packages(&self, set: &PackageSet) -> Result<()> {
        let missing: Vec<_> = set.package.iter().filter(|it| !self.store.has(&it.sha256)).collect();
        let Some(first) = missing.first() else { return Ok(()) };
        self.need_network_for(&first.pin())?;
        let dropped = self.fetch_offered(&*self.apt()?, missing)?;
        let Some(Package { name, version, .. }) = dropped.first() else { return Ok(()) };

        progress::note(format_args!("the mirror has dropped {name} {version}; trying snapshots"));
        let gone = Problem::new(format!("{name} {version} is no longer on the mirror"))
            .hint("run `kimg lock --update` to move to the current packages");
        let snapshot = self.open_apt(Mirrors::snapshot(&self.network.site, &set.snapshot));
        match snapshot.and_then(|snapshot| self.fetch_offered(&snapshot, dropped)) {
            Ok(lost) if lost.is_empty() => Ok(()),
            Ok(_) => Err(gone.into()),
            Err(error) => Err(error.context(gone)),
        }
    }

    /// Returns the packages that this archive does not have.
    fn fetch_offered<'p>(&self, apt: &Apt, packages: Vec<&'p Package>) -> Result<Vec<&'p Package>> {
        let offered = apt.offered(&packages)?;
        let (here, absent): (Vec<&Package>, _) =
            packages.into_iter().partition(|package| offered.contains(&package.sha256));
        let size = |packages: &[&Package]| packages.iter().map(|it| it.size).sum::<u64>();
        let bar = progress::bar(format!("fetching {} Debian packages", here.len()), size(&here));
        let mut batches: Vec<Vec<&Package>> = Vec::new();
        for package in here {
            match batches.last_mut() {
                Some(batch) if size(batch) < APT_BATCH_BYTES => batch.push(package),
                _ => batches.push(vec![package]),
            }
        }
        parallel::map(&batches, APT_PROCESSES, |batch| {
            self.fetch_batch(apt, batch).inspect(|()| bar.inc(size(batch)))
        })?;
        Ok(absent)
    }

    fn fetch_batch(&self, apt: &Apt, batch: &[&Package]) -> Result<()> {
        // Claims are taken in the order of their hashes, so no two builds wait for each other.
        let mut wanted: BTreeMap<_, _> = batch.iter().map(|it| (it.sha256, *it)).collect();
        let _claims = wanted.keys().map(|key| self.store.claim(key)).collect::<Result<Vec<_>>>()?;
        wanted.retain(|digest, _| !self.store.has(digest));
        if wanted.is_empty() {
            return Ok(());
        }
        let packages: Vec<_> = wanted.values().copied().collect();
        let folder = self.store.path(Shelf::Partial, &Digest::of_value(&packages));
        fs_err::create_dir_all(&folder)?;
        apt.download(&packages, &folder).with_context(|| cannot_fetch("Debian packages"))?;
        for file in fs_err::read_dir(&folder)? {
            let file = file?.path();
            if let Some(package) = wanted.remove(&Digest::of_file(&file)?) {
                self.store.admit(&file, &package.sha256)?;
            }
        }
        fs_err::remove_dir_all(folder)?;
        if let Some(Package { name, version, .. }) = wanted.values().next() {
            let cause = format!("apt gave other bytes for {name} {version} than the lock pins");
            bail!(Problem::new(cause).hint("check that only one repository has that version"));
        }
        Ok(())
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
