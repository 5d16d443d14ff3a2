//! Reads systemd units, and enables, disables and masks them as `systemctl` would.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use crate::path::ImagePath;
use crate::problem::{Problem, nearest};
use crate::recipe::{Located, Services, UnitState};
use crate::tree::{Inode, Supplier, SupplierKind, Tree};

const MAX_ALSO: usize = 1000;
const MASK: &str = "/dev/null";

#[derive(Clone, Copy)]
pub enum Scope {
    System,
    User,
}

impl Scope {
    /// Where units are looked for, in order. Links are made in the first.
    pub fn folders(self) -> [String; 3] {
        let scope = if matches!(self, Self::System) { "system" } else { "user" };
        ["/etc", "/usr/local/lib", "/usr/lib"].map(|prefix| format!("{prefix}/systemd/{scope}"))
    }
}

/// A unit file with its drop-ins.
pub struct Unit {
    pub path: ImagePath,
    settings: BTreeMap<String, Vec<String>>,
}

impl Unit {
    /// None if it is absent or masked.
    pub fn load(tree: &Tree, scope: Scope, name: &str) -> Result<Option<Self>> {
        let template = name.split_once('@').zip(name.rsplit_once('.'));
        let template = template.map(|((prefix, _), (_, kind))| format!("{prefix}@.{kind}"));
        let folders = scope.folders();
        let paths: Vec<_> = [name]
            .into_iter()
            .chain(template.as_deref())
            .flat_map(|name| folders.iter().map(move |folder| format!("{folder}/{name}")))
            .collect();
        let Some(path) = paths.iter().find(|path| tree.get(path).is_some()) else {
            return Ok(None);
        };
        let Some(text) = tree.text(path)? else { return Ok(None) };

        let mut unit = Self { path: tree.resolve(path)?, settings: BTreeMap::new() };
        unit.read(&text);
        let drop_ins = paths.iter().rev().flat_map(|path| tree.children(&format!("{path}.d")));
        let drop_ins: BTreeMap<_, _> = drop_ins.map(|(path, _)| (path.name(), path)).collect();
        for (_, path) in drop_ins.into_iter().filter(|(name, _)| name.ends_with(".conf")) {
            unit.read(&tree.text(path)?.unwrap_or_default());
        }
        Ok(Some(unit))
    }

    fn read(&mut self, text: &str) {
        let lines = text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';']));
        for line in lines.collect::<Vec<_>>().join("\n").replace("\\\n", " ").lines() {
            let Some((key, value)) = line.split_once('=') else { continue };
            let values = self.settings.entry(key.trim().to_owned()).or_default();
            match value.trim() {
                "" => values.clear(),
                value => values.push(value.to_owned()),
            }
        }
    }

    pub fn values(&self, key: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.settings.get(key).into_iter().flatten().map(String::as_str)
    }

    fn words(&self, key: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.values(key).flat_map(str::split_whitespace)
    }
}

/// The links that enable `name` and the units that it asks for too, each with its target.
fn links(tree: &Tree, scope: Scope, name: &str) -> Result<Vec<(String, ImagePath)>> {
    let [folder, ..] = scope.folders();
    let (mut names, mut done, mut links) = (vec![name.to_owned()], 0, Vec::new());
    while let Some(name) = names.get(done).cloned() {
        done += 1;
        // A template can ask for ever longer instances of itself.
        ensure!(done <= MAX_ALSO, "`Also` leads from {} to over {MAX_ALSO} units", names[0]);
        let Some(unit) = Unit::load(tree, scope, &name)? else { continue };
        let own_name = if name.contains('@') { &name } else { unit.path.name() };
        let instance = match unit.values("DefaultInstance").last() {
            Some(instance) => own_name.replace("@.", &format!("@{instance}.")),
            None => own_name.to_owned(),
        };
        let parameter = instance.split_once('@').and_then(|(_, rest)| rest.rsplit_once('.'));
        let fill =
            |word: &str| word.replace("%i", parameter.map_or("", |(parameter, _)| parameter));
        for (key, suffix) in
            [("WantedBy", "wants"), ("RequiredBy", "requires"), ("UpheldBy", "upholds")]
        {
            let paths =
                unit.words(key).map(|by| format!("{folder}/{}.{suffix}/{instance}", fill(by)));
            links.extend(paths.map(|path| (path, unit.path.clone())));
        }
        links.extend(
            unit.words("Alias").map(|it| (format!("{folder}/{}", fill(it)), unit.path.clone())),
        );
        for also in unit.words("Also").map(fill) {
            ensure!(
                also.len() <= 255,
                "`Also` leads from {} to a name of over 255 bytes",
                names[0]
            );
            if !names.contains(&also) {
                names.push(also);
            }
        }
    }
    Ok(links)
}

/// Tells whether the unit has anything to enable.
pub fn enable(tree: &mut Tree, scope: Scope, name: &str, by: &Arc<Supplier>) -> Result<bool> {
    let links = links(tree, scope, name)?;
    for (path, target) in &links {
        tree.put_new(path, Inode::symlink(&**target), by)?;
    }
    Ok(!links.is_empty())
}

/// Only recipes before `own_rank` may disable what is not there: a later one may have dropped it.
pub fn apply_wishes(tree: &mut Tree, services: &Services, own_rank: usize) -> Result<()> {
    let [folder, ..] = Scope::System.folders();
    // Enabling comes last, so that it wins where units name one another in `Also`.
    let mut wishes: Vec<_> = services.iter().collect();
    wishes.sort_by_key(|(_, wish)| wish.value == UnitState::Enabled);
    for (name, wish) in wishes {
        let by = Supplier::new("[services]", Some(&wish.place), SupplierKind::Other);
        if wish.value != UnitState::Enabled {
            for (path, target) in links(tree, Scope::System, name)? {
                let is_own = wish.value == UnitState::Disabled || target.name() == &**name;
                if is_own && tree.get(&path).is_some_and(|node| node.link().is_some()) {
                    tree.remove(&path);
                }
            }
        }
        let is_absent = Unit::load(tree, Scope::System, name)?.is_none();
        if wish.value == UnitState::Disabled && is_absent && wish.rank == own_rank {
            bail!(no_such_unit(tree, name, wish));
        }
        if wish.value == UnitState::Masked {
            tree.put(&format!("{folder}/{name}"), Inode::symlink(MASK), &by)?;
        } else if wish.value == UnitState::Enabled && !enable(tree, Scope::System, name, &by)? {
            ensure!(!is_absent, no_such_unit(tree, name, wish));
            let hint = "add `WantedBy=multi-user.target` under [Install] in the unit";
            bail!(wish.problem(format!("{name} does not say what starts it")).hint(hint));
        }
    }
    Ok(())
}

fn no_such_unit(tree: &Tree, name: &str, wish: &Located<UnitState>) -> Problem {
    let all = Scope::System.folders().into_iter().flat_map(|folder| tree.children(&folder));
    let hint = match nearest(name, all.map(|(path, _)| path.name())) {
        Some(likely) => format!("add its package or file, or did you mean `{likely}`?"),
        None => "add its package or file".to_owned(),
    };
    wish.problem(format!("the image has no unit {name}")).hint(hint)
}
