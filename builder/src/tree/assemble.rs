//! Puts a recipe's trees together from what the store holds.

use std::cmp::Reverse;

use anyhow::{Result, ensure};
use kimg_firstboot::image::{DESCRIPTION, Description};
use kimg_firstboot::layout::AGENT;

use super::baked::Blobs;
use super::derive::{self, Package};
use super::part::{Part, Planner, Rule};
use super::step::Steps;
use super::{Inode, Node, Supplier, SupplierKind, Tree, baked, lint};
use crate::digest::Digest;
use crate::lock::Lock;
use crate::problem::Problem;
use crate::recipe::{Contents, Image, ImageBody, ImageName, Located, Patterns, Recipe};
use crate::store::Store;
use crate::unpack::local::Listings;
use crate::{parallel, progress};

#[derive(Clone, Copy)]
pub struct Assembler<'a> {
    pub recipe: &'a Recipe,
    pub lock: &'a Lock,
    pub listings: &'a Listings,
    pub store: &'a Store,
}

pub struct Assembly {
    pub root: Tree,
    /// Those of the root, and of the assembled images.
    pub packages: Vec<Package>,
    /// The digest of each baked image's index or manifest.
    pub images: Vec<(ImageName, Digest)>,
}

impl<'a> Assembler<'a> {
    pub fn assemble(self, steps: &mut Steps) -> Result<Assembly> {
        let recipe = self.recipe;
        let image_removals = recipe.images.iter().map(|image| match &image.body {
            ImageBody::Assembled(contents, _) => Patterns::new(&contents.remove),
            ImageBody::Archive(_) | ImageBody::Ref(_) => Patterns::new(&[]),
        });
        let image_removals = image_removals.collect::<Result<Vec<_>>>()?;
        let removals = Patterns::new(&recipe.root.remove)?;

        let mut base =
            recipe.base.as_ref().map(|it| self.planner(&removals).base(it)).transpose()?;
        let mut root_parts = self.parts(None, &recipe.root, &removals)?;
        let mut image_parts = Vec::new();
        for (image, removals) in recipe.images.iter().zip(&image_removals) {
            image_parts.push(match &image.body {
                ImageBody::Assembled(contents, _) => {
                    self.parts(Some(&image.name), contents, removals)?
                }
                ImageBody::Archive(origin) => {
                    vec![self.planner(removals).whole_archive(origin, &image.place)?]
                }
                ImageBody::Ref(reference) => {
                    vec![self.planner(removals).blobs(reference, &image.place)?]
                }
            });
        }
        let parts = base.iter_mut().chain(&mut root_parts).chain(image_parts.iter_mut().flatten());
        self.unpack(parts.collect())?;

        let (mut root, packages) = place(flatten(base, &removals)?, &root_parts)?;
        derive::system(&mut root, &packages, &recipe.root, recipe, true)?;
        self.finish(&mut root, &removals)?;
        if steps.run_all(&mut root, recipe, &packages, self.store)? {
            self.finish(&mut root, &removals)?;
        }
        lint::check(&root, recipe)?;
        self.describe(&mut root)?;
        self.add_addons(&mut root)?;

        let jobs = recipe.images.iter().zip(&image_parts).zip(&image_removals);
        let images =
            parallel::map(jobs, rayon::current_num_threads(), |((image, parts), removals)| {
                let (blobs, packages) = self.bake(image, parts, removals)?;
                Ok(((image, blobs), packages))
            })?;
        let (images, image_packages): (Vec<_>, Vec<_>) = images.into_iter().unzip();
        let packages = packages.into_iter().chain(image_packages.into_iter().flatten()).collect();
        Ok(Assembly { images: baked::add_layout(&mut root, images)?, root, packages })
    }

    /// For the agent, which tells operators.
    fn describe(self, root: &mut Tree) -> Result<()> {
        if root.file(AGENT).is_none() {
            return Ok(());
        }
        let versions = self.recipe.versions.components.iter().filter_map(|(name, component)| {
            Some((name.to_string(), component.version(|it| self.lock.version_of(it))?.into()))
        });
        let (name, arch) = (self.recipe.name.to_string(), self.recipe.arch.names().debian.into());
        let text = serde_json::to_vec(&Description { name, arch, versions: versions.collect() })?;
        root.put(DESCRIPTION, Inode::file(text)?, &Supplier::derived("description"))
    }

    fn bake(
        self,
        image: &Located<Image>,
        parts: &[Part],
        removals: &Patterns,
    ) -> Result<(Blobs, Vec<Package>)> {
        let Self { recipe, store, .. } = self;
        Ok(match &image.body {
            ImageBody::Ref(_) => (baked::from_registry(&parts[0].packs)?, Vec::new()),
            ImageBody::Archive(_) => {
                let (archive, _) = place(Tree::default(), parts)?;
                (baked::from_archive(&archive, image, recipe.arch)?, Vec::new())
            }
            ImageBody::Assembled(contents, process) => {
                let (mut tree, packages) = place(Tree::default(), parts)?;
                derive::system(&mut tree, &packages, contents, recipe, false)?;
                self.finish(&mut tree, removals)?;
                lint::check_container(&tree, image, process, recipe)?;
                (baked::from_tree(&tree, process, recipe.arch, store)?, packages)
            }
        })
    }

    pub(super) fn planner(self, removals: &'a Patterns) -> Planner<'a> {
        Planner { lock: self.lock, listings: self.listings, removals }
    }

    fn parts(
        self,
        image: Option<&ImageName>,
        contents: &'a Contents,
        removals: &'a Patterns,
    ) -> Result<Vec<Part<'a>>> {
        let planner = self.planner(removals);
        let packages = self.lock.packages(image).into_iter().flat_map(|set| &set.package);
        let mut parts = packages
            .map(|package| Ok(planner.package(package)))
            .chain(contents.archives.iter().map(|archive| planner.archive(archive)))
            .chain(contents.files.iter().map(|file| planner.file(file)))
            .collect::<Result<Vec<_>>>()?;
        parts.sort_by_key(|part| (part.rank(), part.replaces()));
        Ok(parts)
    }

    /// Unpacks the inputs of all trees in one parallel pass, the largest first so that no core
    /// is left with a long one at the end.
    fn unpack(self, mut parts: Vec<&mut Part>) -> Result<()> {
        let inputs = parts.iter().flat_map(|part| part.inputs.iter().map(move |it| (&**part, it)));
        let sized = inputs.map(|(part, input)| (input.size(self.store), part, input));
        let mut jobs: Vec<_> = sized.enumerate().collect();
        jobs.sort_by_key(|(_, (size, ..))| Reverse(*size));
        let bar = progress::bar("unpacking", jobs.iter().map(|(_, (size, ..))| size).sum());
        let workers = rayon::current_num_threads();
        let mut packs = parallel::map(jobs, workers, |(position, (size, part, input))| {
            Ok((position, part.unpack(input, self.store).inspect(|_| bar.inc(size))?))
        })?;
        packs.sort_by_key(|(position, _)| *position);
        let mut packs = packs.into_iter().map(|(_, pack)| pack);
        for part in &mut parts {
            part.packs = packs.by_ref().take(part.inputs.len()).collect();
        }
        Ok(())
    }

    /// Brings the indexes up to date, and applies `remove` to them too.
    fn finish(self, tree: &mut Tree, removals: &Patterns) -> Result<()> {
        derive::indexes(tree, self.recipe.arch)?;
        prune(tree, removals);
        Ok(())
    }
}

/// Applies `remove` to all but the recipe's own entries, which were sifted as they were placed.
fn prune(tree: &mut Tree, removals: &Patterns) {
    let is_removed = |path: &str, node: &Node| {
        let is_input = matches!(node.supplier.kind, SupplierKind::File(_) | SupplierKind::Other);
        !is_input && removals.remove(path, 0)
    };
    let unwanted = tree.iter().filter(|(path, node)| {
        let mut held = node.is_folder().then(|| tree.descendants(path)).into_iter().flatten();
        is_removed(path, node) && held.all(|(path, node)| is_removed(path, node))
    });
    let unwanted: Vec<_> = unwanted.map(|(path, _)| path.clone()).collect();
    unwanted.iter().for_each(|path| tree.remove(path));
}

fn flatten(base: Option<Part>, removals: &Patterns) -> Result<Tree> {
    let (mut tree, _) = place(Tree::default(), base.as_slice())?;
    prune(&mut tree, removals);
    Ok(tree)
}

fn place(mut tree: Tree, parts: &[Part]) -> Result<(Tree, Vec<Package>)> {
    let packages = parts.iter().filter_map(|part| match part.rule {
        Rule::Package(pin) => Some(Package::read(&part.packs[0], pin.sha256, &part.supplier)),
        _ => None,
    });
    let packages = packages.collect::<Result<Vec<_>>>()?;
    if !packages.is_empty() {
        merge_usr(&mut tree)?;
    }
    let package =
        |supplier: &Supplier| packages.iter().find(|it| it.supplier.name == supplier.name);
    let replaces = |new: &Supplier, old: &Supplier| {
        package(new).zip(package(old)).is_some_and(|(new, old)| new.replaces(old))
    };
    parts.iter().try_for_each(|part| part.place(&mut tree, &replaces))?;
    Ok((tree, packages))
}

/// Debian's packages count on these links, whether or not base-files is among them.
fn merge_usr(tree: &mut Tree) -> Result<()> {
    let supplier = Supplier::derived("merged /usr");
    for name in crate::path::MERGED {
        let (link, folder) = (format!("/{name}"), format!("/usr/{name}"));
        tree.put_new(&folder, Inode::folder(), &supplier)?;
        tree.put_new(&link, Inode::symlink(&folder[1..]), &supplier)?;
        ensure!(
            tree.resolve(&link)? == tree.resolve(&folder)?,
            Problem::new(format!("Debian's packages need {link} to be a link to {folder}"))
                .at(tree.get(&link).and_then(|node| node.supplier.place.as_ref()))
                .hint("use a base with a merged /usr, or add no packages to it")
        );
    }
    Ok(())
}
