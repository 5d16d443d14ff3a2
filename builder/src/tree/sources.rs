//! A recipe's local files, as far as its trees take them in.

use anyhow::Result;

use super::{Assembler, Inode, Kind, place};
use crate::content::Entry;
use crate::path::ImagePath;
use crate::recipe::{Body, LocalPath, Origin, Patterns};
use crate::unpack::{Input, local};

impl Assembler<'_> {
    /// The members of `source`. A file that the recipe removes may be a secret, so it comes empty.
    pub fn members_of(self, source: &LocalPath) -> Result<Vec<(ImagePath, Inode)>> {
        let is_this = |origin: &Origin| matches!(origin, Origin::Source(it) if it == source);
        let trees = self.recipe.trees().map(|(_, it)| Ok((&it.files, Patterns::new(&it.remove)?)));
        let trees = trees.collect::<Result<Vec<_>>>()?;
        let mut takers = Vec::new();
        for (files, removals) in &trees {
            for file in files.iter().filter(|it| matches!(&it.body, Body::From(it) if is_this(it)))
            {
                takers.push(self.planner(removals).file(file)?);
            }
        }
        let is_archive = self.recipe.origins().filter(|(it, _)| is_this(it)).count() > takers.len();
        let is_wanted = |entry: &Entry| {
            is_archive || takers.iter().any(|it| matches!(it.target(entry), Ok(Some((_, true)))))
        };

        let mut members = Vec::new();
        for run in local::runs(self.listings.get(source)) {
            let pack = Input::Local(run).pack(self.store, &is_wanted)?;
            for entry in &pack.entries {
                let is_kept = |it: &Inode| !matches!(it.kind, Kind::File(_)) || is_wanted(entry);
                let inode = place::inode(&pack, entry).filter(is_kept);
                members.push((entry.path.clone(), inode.map_or_else(|| Inode::file(""), Ok)?));
            }
        }
        Ok(members)
    }
}
