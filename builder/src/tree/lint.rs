//! Checks on a finished tree, so that a build fails before a boot would.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::derive::units::{Scope, Unit};
use super::derive::{Accounts, libraries};
use super::{Node, SupplierKind, Tree};
use crate::content::{Linkage, Role};
use crate::path::ImagePath;
use crate::problem::Problem;
use crate::recipe::{Image, Located, Patterns, Process, Recipe};

const MAX_SHOWN: usize = 20;

/// Files that must differ from node to node.
const IDENTITIES: [&str; 6] = [
    "/etc/machine-id",
    "/var/lib/dbus/machine-id",
    "/var/lib/systemd/random-seed",
    "/etc/iscsi/initiatorname.iscsi",
    "/etc/nvme/hostnqn",
    "/etc/nvme/hostid",
];

struct Lints<'a> {
    tree: &'a Tree,
    recipe: &'a Recipe,
    library_folders: Vec<String>,
    findings: BTreeSet<(ImagePath, String)>,
}

pub fn check(tree: &Tree, recipe: &Recipe) -> Result<()> {
    let mut lints = Lints::of_files(tree, recipe)?;
    lints.check_units()?;
    lints.report("the image")
}

pub fn check_container(
    tree: &Tree,
    image: &Located<Image>,
    process: &Process,
    recipe: &Recipe,
) -> Result<()> {
    if let Some(program) = process.entrypoint.first().or(process.cmd.first()) {
        let program = if program.contains('/') && !program.starts_with('/') {
            &format!("{}/{program}", process.workdir)
        } else {
            program
        };
        if let Some(flaw) = program_flaw(tree, program, process.search_path()) {
            let hint = "add the program to the image, with `mode = \"0755\"`";
            bail!(
                image.problem(format!("{} starts {program}, which {flaw}", image.name)).hint(hint)
            );
        }
    }
    Lints::of_files(tree, recipe)?.report(&image.name)
}

impl<'a> Lints<'a> {
    fn of_files(tree: &'a Tree, recipe: &'a Recipe) -> Result<Self> {
        let mut library_folders = libraries::folders(tree, recipe.arch)?;
        // Where the loaders of other distributions look.
        library_folders.extend(recipe.base.as_ref().map(|_| "/usr/lib64".to_owned()));
        let mut lints = Self { tree, recipe, library_folders, findings: BTreeSet::new() };
        for (path, node) in tree.iter() {
            let flaws = lints.file_flaws(path, node)?;
            lints.findings.extend(flaws.into_iter().map(|flaw| (path.clone(), flaw)));
        }
        Ok(lints)
    }

    fn file_flaws(&self, path: &ImagePath, node: &Node) -> Result<Vec<String>> {
        let Some(content) = node.content() else { return Ok(Vec::new()) };
        let is_program = node.inode.mode & 0o111 != 0;
        let is_host_key = path.starts_with("/etc/ssh/ssh_host_") && path.ends_with("_key");
        Ok(match content.role() {
            Role::Secret => bail!(Role::secret_problem(path).at(&node.supplier.place)),
            _ if is_host_key || IDENTITIES.contains(&&**path) => {
                let is_blank =
                    ["", "uninitialized", "GenerateName=yes"].contains(&content.text()?.trim());
                (!is_blank)
                    .then(|| "would give every node the same identity".to_owned())
                    .into_iter()
                    .collect()
            }
            _ if node.supplier.kind == SupplierKind::Base => Vec::new(),
            Role::Elf(linkage) if is_program || linkage.soname.is_some() => {
                self.linkage_flaws(path, linkage, node.supplier.is_the_recipe())
            }
            // A package answers for its scripts, and may leave an optional one without its language.
            Role::Script(words) if is_program && node.supplier.is_the_recipe() => {
                let programs = match &words[..] {
                    [env, program, ..] if env.ends_with("/env") && !program.starts_with('-') => {
                        &words[..2]
                    }
                    words => &words[..words.len().min(1)],
                };
                let flaw = |program: &String| {
                    let flaw = program_flaw(self.tree, program, Process::default().search_path())?;
                    let note =
                        if program.ends_with('\r') { "; save it with Unix line ends" } else { "" };
                    Some(format!("is run by {}, which {flaw}{note}", program.escape_debug()))
                };
                programs.iter().filter_map(flaw).collect()
            }
            _ => Vec::new(),
        })
    }

    fn linkage_flaws(
        &self,
        path: &ImagePath,
        linkage: &Linkage,
        is_the_recipes: bool,
    ) -> Vec<String> {
        let arch = self.recipe.arch.names();
        if linkage.machine != arch.elf_machine {
            let flaw = format!("is not built for {}", arch.debian);
            return is_the_recipes.then_some(flaw).into_iter().collect();
        }
        let origin = path.parent().unwrap_or_else(ImagePath::root);
        let own = linkage
            .search_path
            .iter()
            .map(|folder| folder.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin));
        // A library may also count on the search path of the program that loads it.
        let beside = linkage.interpreter.is_none().then(|| origin.to_string());
        let folders: Vec<_> = own.chain(beside).collect();
        let is_found = |name: &String| match name.contains('/') {
            true => self.tree.file(name).is_some(),
            false => (folders.iter().chain(&self.library_folders))
                .any(|folder| self.tree.file(&format!("{folder}/{name}")).is_some()),
        };
        // A package's plug-ins may need libraries that it only recommends.
        let is_checked = is_the_recipes || linkage.interpreter.is_some();
        let needed = linkage.interpreter.iter().chain(&linkage.needed).filter(|_| is_checked);
        needed
            .filter(|name| !is_found(name))
            .map(|name| format!("needs {name}, which is absent"))
            .collect()
    }

    /// Covers the services that something enables, and all that the recipe brings.
    fn check_units(&mut self) -> Result<()> {
        let tree = self.tree;
        let accounts = Accounts::read(tree)?;
        let files =
            Scope::System.folders().into_iter().flat_map(|folder| tree.descendants(&folder));
        let services = files.filter(|(path, node)| {
            let is_enabled = path.contains(".wants/") || path.contains(".requires/");
            path.ends_with(".service") && (is_enabled || node.supplier.is_the_recipe())
        });
        for name in services.map(|(path, _)| path.name()).collect::<BTreeSet<_>>() {
            if let Some(unit) = Unit::load(tree, Scope::System, name)? {
                let flaws = unit_flaws(tree, &accounts, &unit).into_iter();
                self.findings.extend(flaws.map(|flaw| (unit.path.clone(), flaw)));
            }
        }
        Ok(())
    }

    fn report(mut self, subject: &str) -> Result<()> {
        let allowed = Patterns::new(&self.recipe.allowed_by_lints)?;
        self.findings.retain(|(path, _)| !allowed.matches(path));
        let Some((first, _)) = self.findings.first() else { return Ok(()) };
        let supplier = |path: &ImagePath| &self.tree.nodes[path].supplier;
        let lines = self.findings.iter().take(MAX_SHOWN);
        let mut lines: String = lines
            .map(|(path, flaw)| format!("\n  {path} {flaw} (from {})", supplier(path).name))
            .collect();
        if self.findings.len() > MAX_SHOWN {
            lines += &format!("\n  and {} more", self.findings.len() - MAX_SHOWN);
        }
        let hint = format!(
            "add what is missing or `remove` the file; if it is meant so, waive it:\n  \
             [lint]\n  allow = [\"{first}\"]"
        );
        let problem = Problem::new(format!("{subject} would not work as it is:{lines}"));
        bail!(problem.at(&supplier(first).place).hint(hint))
    }
}

fn unit_flaws(tree: &Tree, accounts: &Accounts, unit: &Unit) -> Vec<String> {
    let is_literal = |value: &&str| !value.contains(['%', '$']);
    let conditions =
        ["ConditionPathExists", "ConditionFileIsExecutable"].map(|key| unit.values(key));
    let mut conditions = conditions.into_iter().flatten();
    if conditions.any(|path| path.starts_with("/usr/") && tree.follow(path).is_none()) {
        return Vec::new();
    }
    let commands =
        ["ExecCondition", "ExecStartPre", "ExecStart", "ExecStartPost"].map(|key| unit.values(key));
    let programs = commands.into_iter().flatten().filter_map(|command| {
        let command = command.split_whitespace().next()?;
        let program = command.trim_start_matches(['@', ':', '+', '!', '|']);
        (!program.starts_with('-')).then(|| program.trim_matches(['"', '\'']))
    });
    let mut flaws = Vec::new();
    for program in programs.filter(is_literal) {
        let flaw = program_flaw(tree, program, Process::default().search_path());
        flaws.extend(flaw.map(|flaw| format!("runs {program}, which {flaw}")));
    }
    if !unit.values("DynamicUser").any(|value| matches!(value, "yes" | "true" | "on" | "1")) {
        let user = unit.values("User").last().filter(|user| accounts.uid(user).is_none());
        let group = unit.values("Group").last().filter(|group| accounts.gid(group).is_none());
        let absent = user.into_iter().chain(group).filter(is_literal);
        flaws.extend(absent.map(|name| format!("runs as {name}, an account that is absent")));
    }
    flaws
}

fn program_flaw(tree: &Tree, program: &str, search_path: &str) -> Option<&'static str> {
    let found = match program.contains('/') {
        true => tree.follow(program),
        false => {
            search_path.split(':').find_map(|folder| tree.follow(&format!("{folder}/{program}")))
        }
    };
    match found.filter(|node| node.content().is_some()) {
        None => Some("is absent"),
        Some(node) if node.inode.mode & 0o111 == 0 => Some("is not executable"),
        Some(_) => None,
    }
}
