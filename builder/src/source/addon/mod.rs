//! Pins add-ons' YAML, and finds the container images that it names.

mod chart;
mod helm;

use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};

use self::helm::Helm;
use super::Sources;
use crate::addon::Objects;
use crate::digest::Digest;
use crate::lock::{self, Lock, Locking};
use crate::problem::Problem;
use crate::recipe::{Addon, AddonSource, Image, ImageBody, Located, Origin};
use crate::unpack::local;

impl Sources<'_> {
    /// `lock` has all downloads. Gives the images that the recipe does not supply.
    pub(super) fn pin_addons(
        &self,
        lock: &mut Lock,
        old: &Lock,
        locking: &Locking,
    ) -> Result<Vec<Located<Image>>> {
        let (helm, mut found) = (OnceLock::new(), Vec::<Located<Image>>::new());
        for addon in &self.recipe.addons {
            let images = if matches!(addon.source, AddonSource::Manifest(Origin::Source(_))) {
                Objects::of(addon, None, self.recipe, self.store)?.images(addon)?
            } else {
                let pin = self.pin_addon(addon, (lock, old), locking, &helm)?;
                lock.addon.push(pin.clone());
                pin.images
            };
            for name in images {
                let mut known = self.recipe.images.iter().chain(&found);
                if known.all(|other| other.name.identity() != name.identity()) {
                    let value = Image { name: name.clone(), body: ImageBody::Ref(name) };
                    found.push(Located { value, place: addon.place.clone(), rank: addon.rank });
                }
            }
        }
        Ok(found)
    }

    fn pin_addon(
        &self,
        addon: &Located<Addon>,
        (lock, old): (&Lock, &Lock),
        locking: &Locking,
        helm: &OnceLock<Helm>,
    ) -> Result<lock::Addon> {
        let tools = addon
            .is_chart()
            .then(|| (self.recipe.helm.as_ref().map(|it| &it.from), self.kubernetes(lock)));
        let content = match addon.origin() {
            Some(Origin::Source(source)) => {
                let files = local::read_files(self.recipe, source, |_| true)?;
                Some(Digest::of_value(&Vec::from_iter(
                    files.iter().map(|(path, it)| (path, Digest::of(it))),
                )))
            }
            origin => origin.and_then(|it| lock.of_origin(it)),
        };
        let helm_digest = tools.and_then(|(helm, _)| lock.of_origin(helm?));
        let input = Digest::of_value(&(addon, tools, helm_digest, content));
        let afresh = locking.updates(&addon.name);
        if let Some(pin) = old.addon(&addon.name).filter(|pin| pin.input == input && !afresh) {
            return Ok(pin.clone());
        }
        locking.permit(
            format_args!("it lacks the add-on {} as it is now", addon.name),
            Some(&addon.place),
        )?;
        let sha256 = self.store_yaml(addon, lock, afresh, helm)?;
        let images = Objects::of(addon, Some(sha256), self.recipe, self.store)?.images(addon)?;
        Ok(lock::Addon { name: addon.name.to_string(), input, sha256, images })
    }

    /// A store that lacks a chart's result makes it again.
    pub(super) fn fetch_addons(&self, lock: &Lock) -> Result<()> {
        let helm = OnceLock::new();
        for addon in &self.recipe.addons {
            let Some(pin) = lock.addon(&addon.name).filter(|pin| !self.store.has(&pin.sha256))
            else {
                continue;
            };
            let cause = format!("the add-on {} no longer renders as the lock pins it", addon.name);
            let hint = format!("if you trust its chart, run `kimg lock --update {}`", addon.name);
            ensure!(
                self.store_yaml(addon, lock, false, &helm)? == pin.sha256,
                addon.problem(cause).hint(hint)
            );
        }
        Ok(())
    }

    fn store_yaml(
        &self,
        addon: &Located<Addon>,
        lock: &Lock,
        afresh: bool,
        helm: &OnceLock<Helm>,
    ) -> Result<Digest> {
        let (chart, values) = match &addon.source {
            AddonSource::Chart(chart, values) => (chart, values),
            AddonSource::Manifest(origin) => return self.fetch_origin(origin, &addon.place, lock),
        };
        if helm.get().is_none() {
            let _ = helm.set(self.unpack_helm(addon, lock)?);
        }
        let (helm, folder) = (helm.get().expect("it was just set"), self.store.scratch_folder()?);
        let render = || {
            let path = self.lay_out_chart(chart, &addon.place, lock, afresh, folder.path())?;
            helm.render(addon, &path, values, self.kubernetes(lock))
        };
        let yaml = render().map_err(|error| {
            let problem = addon.problem(format!("cannot render the add-on {}", addon.name));
            problem.hint("check its chart and its values").around(error)
        })?;
        self.store.add(&yaml)
    }

    fn unpack_helm(&self, addon: &Located<Addon>, lock: &Lock) -> Result<Helm> {
        let archive = self.recipe.helm.as_ref().with_context(|| {
            addon
                .problem("a chart needs Helm")
                .hint("add `helm = { conda = \"kubernetes-helm\" }` at the top")
        })?;
        let digest = self.fetch_origin(&archive.from, &archive.place, lock)?;
        Helm::unpack(self.store, digest, &archive.from).map_err(|error| {
            let problem = Problem::new(format!("cannot take Helm from {}", archive.from));
            problem
                .at(&archive.place)
                .hint("name an archive that holds the program `helm`")
                .around(error)
        })
    }

    fn kubernetes<'s>(&'s self, lock: &'s Lock) -> Option<&'s str> {
        let mut components = self.recipe.versions.components.iter();
        components.find(|(name, _)| &***name == "kubernetes")?.1.version(|it| lock.version_of(it))
    }
}
