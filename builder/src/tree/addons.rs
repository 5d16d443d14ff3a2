//! Puts add-ons where control planes look for them.

use anyhow::Result;
use kimg_firstboot::addon::{self, INDEX, Index, objects_path};

use super::{Assembler, Inode, Supplier, Tree};
use crate::addon::Objects;
use crate::digest::Digest;

impl Assembler<'_> {
    pub(super) fn add_addons(self, root: &mut Tree) -> Result<()> {
        let (supplier, mut addons) = (Supplier::derived("add-ons"), Vec::new());
        let (mut network, mut rest) = (Vec::new(), Vec::new());
        for written in &self.recipe.addons {
            let pinned = self.lock.addon(&written.name).map(|pin| pin.sha256);
            let objects = Objects::of(written, pinned, self.recipe, self.store)?;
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
            let names = self.recipe.images.iter().map(|image| &image.name);
            let needed =
                names.filter(|name| addon.needs_images.iter().any(|it| it == name.last_name()));
            let digest = Digest::of_value(&(&addon, &objects.0, Vec::from_iter(needed)));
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
}
