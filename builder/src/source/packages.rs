//! Pins and fetches Debian packages.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};

use super::Sources;
use super::apt::{Apt, Request};
use super::apt_sources::{self, Mirrors};
use super::fetch::cannot_fetch;
use crate::digest::Digest;
use crate::lock::{Lock, Locking, Package, PackageSet};
use crate::problem::Problem;
use crate::recipe::{Contents, ImageName};
use crate::store::Shelf;
use crate::{parallel, progress};

/// apt fetches one file at a time from each host, so several run side by side, each on a batch.
const APT_PROCESSES: usize = 4;
const APT_BATCH_BYTES: u64 = 16 << 20;

impl Sources<'_> {
    pub(super) fn pin_packages(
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

    pub(super) fn fetch_packages(&self, set: &PackageSet) -> Result<()> {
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
}
