//! Puts what a lock pins into the store: each download once, and only after checking it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::apt::Apt;
use super::apt_sources::Mirrors;
use super::{CONNECTIONS, Sources, conda, http};
use crate::digest::Digest;
use crate::lock::{self, Lock, Package, PackageSet};
use crate::problem::{Place, Problem};
use crate::recipe::{Origin, WebUrl};
use crate::store::Shelf;
use crate::{parallel, progress};

/// apt fetches one file at a time from each host, so several run side by side, each on a batch.
const APT_PROCESSES: usize = 4;
const APT_BATCH_BYTES: u64 = 16 << 20;

enum Job<'a> {
    Debian(&'a [PackageSet]),
    Conda(&'a lock::Conda, &'a Place),
    Url(&'a lock::Download, &'a Place),
}

impl Sources<'_> {
    pub fn fetch(&self, lock: &Lock) -> Result<()> {
        let others = self.recipe.origins().filter_map(|(origin, place)| match origin {
            Origin::Conda(request) => Some(Job::Conda(lock.conda(request)?, place)),
            Origin::Url(download) => Some(Job::Url(lock.download(download)?, place)),
            Origin::Source(_) => None,
        });
        let jobs = std::iter::once(Job::Debian(&lock.debian)).chain(others);
        parallel::map(jobs, CONNECTIONS, |job| match job {
            Job::Debian(sets) => sets.iter().try_for_each(|set| self.fetch_packages(set)),
            Job::Conda(pin, place) => self.fetch_conda(pin, place),
            Job::Url(pin, place) => self.fetch_url(pin, place),
        })?;
        Ok(())
    }

    /// Runs `download` unless the store has `digest`, or gets it from a concurrent build.
    fn once(
        &self,
        name: &str,
        digest: &Digest,
        download: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if self.store.has(digest) {
            return Ok(());
        }
        self.need_network(format_args!("fetch {name} (sha256 {digest})"))?;
        let _claim = self.store.claim(digest)?;
        if self.store.has(digest) { Ok(()) } else { download() }
    }

    fn fetch_url(&self, pin: &lock::Download, place: &Place) -> Result<()> {
        let lock::Download { url, sha256, .. } = pin;
        self.once(url.as_str(), sha256, || {
            let partial = self.store.path(Shelf::Partial, sha256);
            let is_resumed = partial.exists();
            let mut found = complete(url, place, &partial, true)?;
            if found != *sha256 && is_resumed {
                found = complete(url, place, &partial, false)?;
            }
            self.admit(url.as_str(), place, &partial, found, *sha256)
        })
    }

    fn fetch_conda(&self, pin: &lock::Conda, place: &Place) -> Result<()> {
        let name = format!("{} {}", pin.request.name(), pin.version);
        self.once(&name, &pin.sha256, || {
            let _bar = progress::bar(format!("fetching {name}"), pin.size);
            let folder = self.store.scratch_folder()?;
            let file = conda::download(self.store, pin, folder.path())
                .with_context(|| cannot_fetch(&name).at(place))?;
            self.admit(&name, place, &file, Digest::of_file(&file)?, pin.sha256)
        })
    }

    fn fetch_packages(&self, set: &PackageSet) -> Result<()> {
        let missing: Vec<_> = set.package.iter().filter(|it| !self.store.has(&it.sha256)).collect();
        let Some(Package { name, version, sha256, .. }) = missing.first() else { return Ok(()) };
        self.need_network(format_args!("fetch {name} {version} (sha256 {sha256})"))?;
        let dropped = self.fetch_offered(&*self.apt()?, missing)?;
        let Some(Package { name, version, .. }) = dropped.first() else { return Ok(()) };

        progress::note(format_args!("the mirror has dropped {name} {version}; trying snapshots"));
        let gone = Problem::new(format!("{name} {version} is no longer on the mirror"))
            .hint("run `kimg lock --update` to move to the current packages");
        let snapshot = self.open_apt(Mirrors::snapshot(&self.site, &set.snapshot));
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

    fn admit(
        &self,
        name: &str,
        place: &Place,
        file: &Path,
        found: Digest,
        pinned: Digest,
    ) -> Result<()> {
        if found != pinned {
            fs_err::remove_file(file)?;
            bail!(wrong_hash(name, place, found, pinned));
        }
        self.store.admit(file, &pinned)
    }
}

/// Downloads `url` to `file`, and hashes it.
pub(super) fn complete(
    url: &WebUrl,
    place: &Place,
    file: &Path,
    is_pinned: bool,
) -> Result<Digest> {
    http::download(url, file, is_pinned).with_context(|| cannot_fetch(url.as_str()).at(place))?;
    Ok(Digest::of_file(file)?)
}

fn cannot_fetch(name: &str) -> Problem {
    Problem::new(format!("cannot fetch {name}"))
        .hint("check the address and the network; running the command again resumes")
}

pub(super) fn wrong_hash(name: &str, place: &Place, found: Digest, pinned: Digest) -> Problem {
    Problem::new(format!("{name} has the wrong hash\nexpected {pinned}\n   found {found}"))
        .at(place)
        .hint("if you trust these bytes, correct `sha256`; without one, run `kimg lock --update`")
}
