//! Which of a lock's pins a command may change.

use anyhow::{Result, bail};

use super::Lock;
use crate::problem::{Place, Problem, suggestion};
use crate::recipe::ImageName;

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
    pub fn updates_image(&self, image: &ImageName) -> bool {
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

    pub fn check_name(&self, lock: &Lock) -> Result<()> {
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
            let hint = suggestion(
                name,
                names.iter().map(String::as_str),
                "name a package, a URL, a URL's file, an image, an add-on or a step",
            );
            bail!(Problem::new(format!("the lock pins nothing named `{name}`")).hint(hint));
        }
        Ok(())
    }
}
