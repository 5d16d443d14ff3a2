//! Lays recipes over one another.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::versions::{Component, Supported};
use super::*;
use crate::problem::{Problem, suggestion};

/// Of any one kind, in all the recipes together.
const MAX_ENTRIES: usize = 10_000;

/// One recipe, as its file has it.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Written {
    /// Names the outputs. It is not inherited.
    name: Option<Name>,
    /// Built-in recipes like `kimg:lab`, or paths. They apply in order, and this file last.
    #[serde(rename = "extends")]
    #[schemars(with = "Vec<String>")]
    _extends: IgnoredAny,
    /// What each `${name}` stands for.
    #[serde(rename = "vars")]
    #[schemars(with = "BTreeMap<String, String>")]
    _vars: IgnoredAny,
    arch: Option<Arch>,
    /// The outputs; by default `raw`.
    formats: Option<BTreeSet<Format>>,
    /// The room for each of a disk's two roots, like "4GiB".
    slot_size: Option<Located<Size>>,
    /// An image that the root starts from.
    base: Option<Located<ImageName>>,
    /// Entries of earlier recipes to leave out.
    drop: Vec<Located<String>>,
    /// Patterns of paths to leave out.
    remove: Vec<Located<Pattern>>,
    debian: WrittenDebian,
    /// Each has a `path`, and one of `url`, `source`, `text`, `link` and `folder`.
    file: Vec<Located<File>>,
    /// Each is unpacked from a `url`, a `source` or a `conda` package.
    archive: Vec<Located<Archive>>,
    /// Container images that start with no network.
    image: Vec<Located<Image>>,
    /// Manifests and charts that control planes apply.
    addon: Vec<Located<Addon>>,
    /// Where the Helm that renders charts comes from.
    helm: Option<Located<Archive>>,
    /// Commands run inside the tree, with no network.
    step: Vec<Located<Step>>,
    user: Vec<Located<User>>,
    services: WrittenServices,
    kernel: Kernel,
    lint: WrittenLint,
    versions: BTreeMap<Name, Located<Component>>,
    supported: Vec<Located<Supported>>,
    /// Components whose versions are not checked.
    waive: Vec<Located<Name>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct WrittenDebian {
    suite: Option<AptWord>,
    components: Vec<AptWord>,
    security: Option<bool>,
    updates: Option<bool>,
    repository: Vec<Located<AptRepository>>,
    essential: Option<bool>,
    packages: Vec<Located<PackageSpec>>,
    omit: Vec<PackageSpec>,
    scripts: BTreeMap<String, Script>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct WrittenServices {
    enable: Vec<Located<UnitName>>,
    disable: Vec<Located<UnitName>>,
    mask: Vec<Located<UnitName>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct WrittenLint {
    allow: Vec<Located<Pattern>>,
}

/// An entry that a later recipe can replace or drop.
trait Named {
    fn id(&self) -> Option<&str>;

    /// Whether it adds to its namesake of an earlier recipe, rather than replacing it.
    fn joins(&self, _earlier: &Self) -> bool {
        false
    }

    /// Whether two of one name in the same recipe are a mistake.
    const UNIQUE: bool = true;
}

impl Named for File {
    fn id(&self) -> Option<&str> {
        Some(&self.path)
    }

    // If they are files after all, the later recipe's wins in the tree.
    fn joins(&self, earlier: &Self) -> bool {
        [self, earlier]
            .iter()
            .all(|it| matches!(it.body, Body::Folder | Body::From(Origin::Source(_))))
    }

    // Folders merge, and the tree finds the clashes.
    const UNIQUE: bool = false;
}

impl Named for Archive {
    fn id(&self) -> Option<&str> {
        Some(&self.name)
    }

    const UNIQUE: bool = false;
}

impl Named for Image {
    fn id(&self) -> Option<&str> {
        Some(self.name.identity())
    }
}

impl Named for Addon {
    fn id(&self) -> Option<&str> {
        Some(&self.name)
    }
}

impl Named for Supported {
    fn id(&self) -> Option<&str> {
        Some(&self.name)
    }

    const UNIQUE: bool = false;
}

impl Named for Step {
    fn id(&self) -> Option<&str> {
        self.name.as_deref()
    }
}

impl Named for User {
    fn id(&self) -> Option<&str> {
        Some(&self.name)
    }
}

impl Named for PackageSpec {
    fn id(&self) -> Option<&str> {
        Some(self.name())
    }

    const UNIQUE: bool = false;
}

impl Named for Name {
    fn id(&self) -> Option<&str> {
        Some(self)
    }

    const UNIQUE: bool = false;
}

pub(super) fn merge(layers: Vec<Written>) -> Result<Meaning, Problem> {
    let name = layers.last().and_then(|top| top.name.clone()).ok_or_else(|| {
        Problem::new("the recipe has no name").hint("put `name = \"node\"` on its first line")
    })?;
    let mut meaning = Meaning {
        name,
        arch: Arch::default(),
        formats: BTreeSet::new(),
        slot_size: None,
        base: None,
        debian: Debian::default(),
        root: Contents::default(),
        images: Vec::new(),
        steps: Vec::new(),
        users: Vec::new(),
        services: Services::new(),
        addons: Vec::new(),
        helm: None,
        kernel: Kernel::default(),
        allowed_by_lints: Vec::new(),
        versions: Versions::default(),
    };
    layers.into_iter().try_for_each(|layer| meaning.add(layer))?;
    if meaning.formats.is_empty() {
        meaning.formats.insert(Format::Raw);
    }
    meaning.root.packages.sort_by(|a, b| a.value.cmp(b));
    meaning.addons = super::addon::in_order(meaning.addons)?;
    Ok(meaning)
}

impl Meaning {
    fn add(&mut self, layer: Written) -> Result<(), Problem> {
        layer.drop.iter().try_for_each(|name| self.drop_entry(name))?;
        self.arch = layer.arch.unwrap_or(self.arch);
        self.formats = layer.formats.unwrap_or(std::mem::take(&mut self.formats));
        self.slot_size = layer.slot_size.or(self.slot_size.take());
        self.base = layer.base.or(self.base.take());
        self.versions.components.extend(layer.versions);
        overlay(&mut self.versions.supported, layer.supported)?;
        overlay(&mut self.versions.waived, layer.waive)?;
        self.root.remove.extend(layer.remove);
        self.allowed_by_lints.extend(layer.lint.allow);
        self.kernel.cmdline.0.extend(layer.kernel.cmdline.0);
        overlay(&mut self.kernel.modules, layer.kernel.modules)?;
        overlay(&mut self.kernel.initrd_modules, layer.kernel.initrd_modules)?;
        overlay(&mut self.root.files, layer.file)?;
        overlay(&mut self.root.archives, layer.archive)?;
        overlay(&mut self.images, layer.image)?;
        overlay(&mut self.addons, layer.addon)?;
        self.helm = layer.helm.or(self.helm.take());
        overlay(&mut self.steps, layer.step)?;
        overlay(&mut self.users, layer.user)?;
        self.add_services(layer.services)?;
        self.add_debian(layer.debian)
    }

    fn add_debian(&mut self, layer: WrittenDebian) -> Result<(), Problem> {
        let debian = &mut self.debian;
        if let Some(suite) = layer.suite {
            debian.suite = suite.to_lowercase();
        }
        debian.components.extend(layer.components.iter().map(ToString::to_string));
        debian.security = layer.security.unwrap_or(debian.security);
        debian.updates = layer.updates.unwrap_or(debian.updates);
        debian.essential = layer.essential.unwrap_or(debian.essential);
        debian.repositories.extend(layer.repository);
        debian.scripts.extend(layer.scripts);
        debian.omit.retain(|omitted| layer.packages.iter().all(|it| it.name() != omitted.name()));
        overlay(&mut self.root.packages, layer.packages)?;
        self.root
            .packages
            .retain(|package| layer.omit.iter().all(|it| it.name() != package.name()));
        debian.omit.extend(layer.omit);
        Ok(())
    }

    fn add_services(&mut self, layer: WrittenServices) -> Result<(), Problem> {
        use UnitState::*;
        for (units, state) in
            [(layer.enable, Enabled), (layer.disable, Disabled), (layer.mask, Masked)]
        {
            for Located { value: unit, place, rank } in units {
                let wish = Located { value: state, place, rank };
                if let Some(other) = self.services.get(&unit)
                    && (other.rank, other.value) == (rank, Enabled)
                    && state != Enabled
                {
                    let problem = other.problem(format!("{unit} is both enabled and not"));
                    return Err(problem.at(&wish.place).hint("keep one of the two"));
                }
                self.services.insert(unit, wish);
            }
        }
        Ok(())
    }

    fn drop_entry(&mut self, name: &Located<String>) -> Result<(), Problem> {
        let image = ImageName::try_from(name.value.clone()).ok();
        let ids = [
            take(&mut self.root.packages, name),
            take(&mut self.root.archives, name),
            take(&mut self.root.files, name),
            take(&mut self.images, image.as_ref().map_or(name, ImageName::identity)),
            take(&mut self.addons, name),
            take(&mut self.steps, name),
            take(&mut self.users, name),
            take(&mut self.kernel.modules, name),
            take(&mut self.kernel.initrd_modules, name),
        ];
        if ids.iter().any(Result::is_ok) {
            return Ok(());
        }
        let known = ids.iter().filter_map(|ids| ids.as_ref().err()).flatten().map(String::as_str);
        let hint = suggestion(
            name,
            known,
            "`drop` takes entries of earlier recipes; `remove` takes paths",
        );
        Err(name.problem(format!("no earlier recipe has an entry `{}`", name.value)).hint(hint))
    }
}

/// Takes out the entries called `id`, or tells what names there are.
fn take<T: Named>(entries: &mut Vec<Located<T>>, id: &str) -> Result<(), Vec<String>> {
    match entries.extract_if(.., |entry| entry.id() == Some(id)).count() {
        0 => Err(entries.iter().filter_map(|entry| entry.id()).map(str::to_owned).collect()),
        _ => Ok(()),
    }
}

/// Adds `later`, each in the position of an earlier recipe's entry of its name if there is one.
fn overlay<T: Named>(entries: &mut Vec<Located<T>>, later: Vec<Located<T>>) -> Result<(), Problem> {
    if let Some(entry) = later.get(MAX_ENTRIES.saturating_sub(entries.len())) {
        let problem = entry.problem(format!("the list has over {MAX_ENTRIES} entries"));
        return Err(problem.hint("bring many files as one `source` folder, or as an archive"));
    }
    let mut names: HashSet<_> =
        entries.iter().filter_map(|it| it.id().map(str::to_owned)).collect();
    for entry in later {
        if entry.id().is_none_or(|id| names.insert(id.to_owned())) {
            entries.push(entry);
            continue;
        }
        let is_namesake = |other: &Located<T>| other.id() == entry.id();
        let twin = entries.iter().find(|other| is_namesake(other) && other.rank == entry.rank);
        if T::UNIQUE
            && let (Some(twin), Some(id)) = (twin, entry.id())
        {
            let problem = twin.problem(format!("two entries are named `{id}`"));
            return Err(problem.at(&entry.place).hint("rename or delete one"));
        }
        let is_replaced = |other: &Located<T>| {
            is_namesake(other) && other.rank < entry.rank && !entry.joins(other)
        };
        let position = entries.iter().position(is_replaced).unwrap_or(entries.len());
        entries.retain(|other| !is_replaced(other));
        entries.insert(position, entry);
    }
    Ok(())
}
