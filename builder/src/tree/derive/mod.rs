//! Works out what installing the packages would have done, without running their scripts.
//!
//! Debhelper's snippets and the usual triggers are understood here. What a package's own lines do
//! is data, in `images/debian/scripts.toml` or in the recipe.

mod accounts;
mod alternatives;
mod certificates;
mod dpkg;
#[cfg(test)]
mod fuzz;
mod kmod_index;
pub mod libraries;
mod modules;
mod pam;
mod scripts;
mod sysusers;
mod tmpfiles;
pub mod units;

use std::collections::BTreeMap;
use std::sync::LazyLock;

pub use accounts::Accounts;
use anyhow::{Context, Result, bail};
pub use dpkg::Package;
pub use modules::KernelModules;

use self::scripts::Findings;
use super::{Inode, Tree};
use crate::problem::Problem;
use crate::recipe::{Arch, Contents, Effects, Recipe, Script, builtin};

static KNOWN_SCRIPTS: LazyLock<BTreeMap<String, Script>> = LazyLock::new(|| {
    let table = builtin::file("images/debian/scripts.toml").expect("kimg carries it");
    toml::from_slice(table).expect("it is tested")
});

/// A package, with all that its scripts amount to.
struct Install<'a> {
    package: &'a Package,
    findings: Findings,
    effects: Effects,
}

/// Configures the packages and files of a fresh tree. Only the root is a `node`.
pub fn system(
    tree: &mut Tree,
    packages: &[Package],
    contents: &Contents,
    recipe: &Recipe,
    is_node: bool,
) -> Result<()> {
    let installs = account_for(packages, recipe)?;
    let users = if is_node { &recipe.users[..] } else { &[] };
    let effect_users = installs.iter().map(|install| install.effects.users.as_str());
    let accounts = sysusers::apply(tree, effect_users, users)?;
    accounts.give_files(tree, &contents.files)?;

    for Install { package, findings, effects } in &installs {
        let mut apply = || {
            tmpfiles::apply(tree, &accounts, &effects.files, &package.supplier)?;
            tmpfiles::apply(tree, &accounts, &findings.files, &package.supplier)?;
            for name in &findings.tmpfiles {
                let lines = tree.text(&format!("/usr/lib/tmpfiles.d/{name}"))?.unwrap_or_default();
                tmpfiles::apply(tree, &accounts, &lines, &package.supplier)?;
            }
            anyhow::Ok(())
        };
        apply().with_context(|| format!("cannot configure {}", package.name))?;
    }
    for Install { package, findings, effects } in &installs {
        let own = effects.enable.iter().map(|unit| (units::Scope::System, &**unit));
        for (scope, unit) in findings.units.iter().map(|(scope, it)| (*scope, &**it)).chain(own) {
            units::enable(tree, scope, unit, &package.supplier)?;
        }
    }
    alternatives::install(tree, installs.iter().flat_map(|it| &it.findings.alternatives))?;
    pam::configure(tree)?;
    list_shells(tree)?;
    dpkg::record(tree, packages, recipe)?;
    if is_node {
        units::apply_wishes(tree, &recipe.services, recipe.rank)?;
        modules::load_at_boot(tree, &recipe.kernel.modules)?;
    }
    Ok(())
}

/// Rebuilds the indexes that follow from other files.
pub fn indexes(tree: &mut Tree, arch: Arch) -> Result<()> {
    libraries::index(tree, arch)?;
    modules::index(tree)?;
    certificates::bundle(tree)
}

fn account_for<'a>(packages: &'a [Package], recipe: &Recipe) -> Result<Vec<Install<'a>>> {
    let (mut installs, mut unexplained) = (Vec::new(), Vec::new());
    for package in packages {
        let findings = Findings::of(&package.scripts);
        let known = KNOWN_SCRIPTS.iter().find(|(name, _)| match name.strip_suffix('*') {
            Some(prefix) => package.name.starts_with(prefix),
            None => **name == package.name,
        });
        let effects = match recipe.debian.scripts.get(&package.name).or(known.map(|it| it.1)) {
            Some(Script::Effects(effects)) => effects.clone(),
            Some(Script::Choice(_)) => Effects::default(),
            None => {
                unexplained.extend(findings.unexplained.clone().map(|line| (&package.name, line)));
                Effects::default()
            }
        };
        installs.push(Install { package, findings, effects });
    }
    if !unexplained.is_empty() {
        let lines = unexplained.iter().map(|(name, line)| format!("\n  {name} {line}"));
        let waivers = unexplained.iter().map(|(name, _)| format!("\n  \"{name}\" = \"skip\""));
        let (lines, waivers): (String, String) = (lines.collect(), waivers.collect());
        bail!(
            Problem::new(format!("kimg cannot tell what these maintainer scripts do:{lines}"))
                .hint(format!(
                    "waive each in the recipe, or write \"run\" to run it as a step:\n  \
                     [debian.scripts]{waivers}"
                ))
        );
    }
    Ok(installs)
}

fn list_shells(tree: &mut Tree) -> Result<()> {
    let Some(mut listed) = tree.text("/usr/share/debianutils/shells")? else { return Ok(()) };
    for (path, _) in tree.children("/usr/share/debianutils/shells.d") {
        listed += &tree.text(path)?.unwrap_or_default();
    }
    let mut shells = Vec::new();
    for line in listed.lines() {
        let real = line.starts_with('/').then(|| tree.locate(line)).transpose()?;
        for shell in [line].into_iter().chain(real.as_deref()).map(|shell| format!("{shell}\n")) {
            if !shells.contains(&shell) {
                shells.push(shell);
            }
        }
    }
    tree.put_default("/etc/shells", Inode::file(shells.concat())?, "shell list")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_table_of_known_scripts_parses() {
        assert!(super::KNOWN_SCRIPTS.contains_key("libc6"));
    }
}
