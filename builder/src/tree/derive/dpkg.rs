//! Debian packages as dpkg knows them, and its database, which scanners read.

use std::sync::Arc;

use anyhow::{Context, Result};
use deb822_fast::Paragraph;

use crate::content::{Content, Pack};
use crate::digest::Digest;
use crate::recipe::Recipe;
use crate::tree::{Inode, Supplier, Tree};
use crate::unpack::CONTROL;

const DATABASE: &str = "/var/lib/dpkg";

pub struct Package {
    pub name: String,
    pub sha256: Digest,
    pub supplier: Arc<Supplier>,
    control: String,
    fields: Paragraph,
    paths: String,
    /// Those that a first install runs, in order, by name.
    pub(super) scripts: Vec<(&'static str, String)>,
    templates: Option<Content>,
}

impl Package {
    pub fn read(pack: &Pack, sha256: Digest, supplier: &Arc<Supplier>) -> Result<Self> {
        let member = |name: &str| {
            let path = format!("{CONTROL}/{name}");
            pack.content(pack.entries.iter().find(|entry| *entry.path == path)?)
        };
        let broken = || format!("{} has no valid control file", supplier.name);
        let control = member("control").with_context(broken)?.text()?;
        let fields: Paragraph = control.parse().with_context(broken)?;
        let scripts =
            ["preinst", "postinst"].into_iter().filter_map(|name| Some((name, member(name)?)));
        let paths = pack.entries.iter().map(|entry| &entry.path);
        let paths = paths.filter(|path| !path.is_within(CONTROL) && !path.is_root());
        Ok(Self {
            name: fields.get("Package").with_context(broken)?.to_owned(),
            sha256,
            supplier: supplier.clone(),
            control,
            fields,
            paths: paths.map(|path| format!("{path}\n")).collect(),
            scripts: scripts
                .map(|(name, script)| Ok((name, script.text()?)))
                .collect::<Result<_>>()?,
            templates: member("templates"),
        })
    }

    /// Empty if it has none.
    pub fn field(&self, name: &str) -> &str {
        self.fields.get(name).unwrap_or_default()
    }

    pub fn replaces(&self, other: &Self) -> bool {
        self.field("Replaces")
            .split(',')
            .any(|it| it.split(['(', ':']).next().map(str::trim) == Some(&other.name))
    }

    pub fn runs_scripts(&self, recipe: &Recipe) -> bool {
        recipe.debian.scripts.get(&self.name).is_some_and(|script| script.is_run())
    }

    /// Runs its scripts as dpkg does on a first install.
    pub fn script_command(&self) -> String {
        let (name, arch) = (&self.name, self.field("Architecture"));
        let calls = self.scripts.iter().map(|(script, _)| {
            let arguments = if *script == "preinst" { "install" } else { "configure ''" };
            format!("DPKG_MAINTSCRIPT_NAME={script} {} {arguments}\n", self.info_path(script))
        });
        let calls: String = calls.collect();
        format!("export DPKG_MAINTSCRIPT_PACKAGE={name} DPKG_MAINTSCRIPT_ARCH={arch}\n{calls}")
    }

    fn info_path(&self, kind: &str) -> String {
        match self.field("Multi-Arch") {
            "same" => {
                format!("{DATABASE}/info/{}:{}.{kind}", self.name, self.field("Architecture"))
            }
            _ => format!("{DATABASE}/info/{}.{kind}", self.name),
        }
    }
}

pub fn record(tree: &mut Tree, packages: &[Package], recipe: &Recipe) -> Result<()> {
    let mut status = status_of_base(tree, packages)?;
    let mut put = |path: &str, inode| tree.put_derived(path, inode, "dpkg database");
    for package in packages {
        let (first, rest) = package.control.trim().split_once('\n').unwrap_or_default();
        status += &format!("{first}\nStatus: install ok installed\n{rest}\n\n");
        put(&package.info_path("list"), Inode::file(format!("/.\n{}", package.paths))?)?;
        if package.runs_scripts(recipe) {
            for (name, text) in &package.scripts {
                put(&package.info_path(name), Inode { mode: 0o755, ..Inode::file(text)? })?;
            }
            if let Some(templates) = &package.templates {
                put(&package.info_path("templates"), Inode::holding(templates.clone()))?;
            }
        }
    }
    if !packages.is_empty() {
        put(&format!("{DATABASE}/status"), Inode::file(status)?)?;
        put(&format!("{DATABASE}/info/format"), Inode::file("1\n")?)?;
    }
    Ok(())
}

/// The base image's records, but for the packages that the recipe brings anew.
fn status_of_base(tree: &Tree, packages: &[Package]) -> Result<String> {
    let path = format!("{DATABASE}/status");
    let text = tree.text(&path)?.filter(|_| tree.is_from_base(&path)).unwrap_or_default();
    let is_kept = |record: &&str| {
        let name = record.lines().find_map(|line| line.strip_prefix("Package: "));
        name.is_some_and(|name| packages.iter().all(|package| package.name != name))
    };
    Ok(text.split("\n\n").filter(is_kept).flat_map(|record| [record.trim(), "\n\n"]).collect())
}
