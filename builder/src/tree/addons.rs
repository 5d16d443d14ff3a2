//! Puts add-ons where control planes look for them.

use anyhow::{Result, bail};
use kimg_firstboot::addon::{self, INDEX, Index, objects_path, title};

use super::{Assembler, Inode, Supplier, Tree};
use crate::addon::Objects;
use crate::content::Role;
use crate::digest::Digest;
use crate::recipe::{Addon, ImageName, Located};
use crate::secrets;

impl Assembler<'_> {
    pub(super) fn add_addons(self, root: &mut Tree) -> Result<()> {
        let (supplier, mut addons) = (Supplier::derived("add-ons"), Vec::new());
        let (mut network, mut rest) = (Vec::new(), Vec::new());
        for written in &self.recipe.addons {
            let pinned = self.lock.addon(&written.name).map(|pin| pin.sha256);
            let objects = Objects::of(written, pinned, self.recipe, self.store)?;
            if let Some(object) = objects.0.iter().find(|it| secrets::are_in_object(it)) {
                bail!(Role::secret_problem(&title(object)).at(&written.place));
            }
            let addon = addon::Addon {
                name: written.name.to_string(),
                namespace: written.namespace.to_string(),
                after: written.after.iter().map(|name| name.to_string()).collect(),
                is_network: written.is_network,
                is_enabled: written.is_enabled,
                parameters: written.parameters.clone(),
                needs_images: objects.needed_images(),
            };
            // A placeholder's image is part of what the add-on is.
            let needed = addon.needs_images.iter().map(|name| self.image_called(name, written));
            let digest =
                Digest::of_value(&(&addon, &objects.0, needed.collect::<Result<Vec<_>>>()?));
            if addon.is_network { &mut network } else { &mut rest }.push(digest);
            root.put(
                &objects_path(&addon.name),
                Inode::file(serde_json::to_vec(&objects.0)?)?,
                &supplier,
            )?;
            addons.push(addon);
        }
        if addons.is_empty() {
            return Ok(());
        }
        let index =
            Index { sets: [network, rest].map(|set| Digest::of_value(&set).short()), addons };
        root.put(INDEX, Inode::file(serde_json::to_vec(&index)?)?, &supplier)
    }

    fn image_called(self, name: &str, addon: &Located<Addon>) -> Result<Option<ImageName>> {
        let mut images = self.recipe.images.iter().filter(|it| it.name.last_name() == name);
        let first = images.next().map(|it| it.name.clone());
        if let (Some(first), Some(second)) = (&first, images.next()) {
            let cause = format!(
                "{} takes the image called `{name}`, and there are {first} and {}",
                addon.name, second.name
            );
            bail!(second.problem(cause).hint("bake only one of them"));
        }
        Ok(first)
    }
}
