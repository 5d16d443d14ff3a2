//! A kernel's modules, and the indexes that `depmod` would write for them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Result, bail};

use super::kmod_index;
use crate::content::{Content, Role, module_fields};
use crate::problem::{Problem, nearest};
use crate::recipe::{Located, Name};
use crate::tree::{Inode, Tree};

const FOLDER: &str = "/usr/lib/modules";

pub struct KernelModules<'a> {
    pub release: &'a str,
    /// In the kernel's link order, which decides between modules that claim one device.
    modules: Vec<Module<'a>>,
    by_name: HashMap<String, usize>,
    built_in: BTreeSet<String>,
}

pub struct Module<'a> {
    pub name: String,
    /// From the kernel's folder.
    pub path: &'a str,
    pub content: &'a Content,
    fields: &'a [(String, String)],
}

impl Module<'_> {
    fn values(&self, field: &str) -> impl Iterator<Item = &str> {
        self.fields.iter().filter(move |(key, _)| key == field).map(|(_, value)| value.as_str())
    }
}

impl<'a> KernelModules<'a> {
    pub fn all(tree: &'a Tree) -> Result<Vec<Self>> {
        let folders = tree.children(FOLDER).filter(|(_, node)| node.is_folder());
        folders.map(|(folder, _)| Self::read(tree, folder, folder.name())).collect()
    }

    fn read(tree: &'a Tree, folder: &str, release: &'a str) -> Result<Self> {
        let list = |name| -> Result<Vec<String>> {
            let text = tree.text(&format!("{folder}/{name}"))?.unwrap_or_default();
            Ok(text.lines().map(name_of).collect())
        };
        let mut found = BTreeMap::new();
        for (path, node) in tree.descendants(folder) {
            if let Some(content) = node.content()
                && let Role::Module(fields) = content.role()
            {
                let module = Module {
                    name: name_of(path),
                    path: &path[folder.len() + 1..],
                    content,
                    fields,
                };
                // One from outside the kernel's own tree replaces its namesake.
                if !(module.path.starts_with("kernel/") && found.contains_key(&module.name)) {
                    found.insert(module.name.clone(), module);
                }
            }
        }
        let order = list("modules.order")?;
        let mut modules: Vec<_> = order.iter().filter_map(|name| found.remove(name)).collect();
        modules.extend(found.into_values());
        let by_name =
            modules.iter().enumerate().map(|(index, it)| (it.name.clone(), index)).collect();
        Ok(Self {
            release,
            modules,
            by_name,
            built_in: list("modules.builtin")?.into_iter().collect(),
        })
    }

    /// The modules to load for `wanted`, each after those that it needs or does better with.
    pub fn load_order(&self, wanted: &[Located<Name>]) -> Result<Vec<&Module<'a>>> {
        let mut order = Vec::new();
        for entry in wanted {
            let name = name_of(entry);
            match self.by_name.get(&name) {
                Some(&index) => self.visit(index, true, &mut BTreeSet::new(), &mut order)?,
                None if self.built_in.contains(&name) => {}
                None => {
                    let hint = match nearest(&name, self.modules.iter().map(|it| &*it.name)) {
                        Some(likely) => format!("`drop` it, or did you mean `{likely}`?"),
                        None => "`drop` it, or use a kernel that has it".to_owned(),
                    };
                    bail!(entry.problem(format!("the kernel has no module {name}")).hint(hint));
                }
            }
        }
        Ok(order.into_iter().map(|index| &self.modules[index]).collect())
    }

    /// The module of that name, or else all that have it as an alias, as `crc32c` is.
    fn answering_to(&self, name: &str) -> Vec<usize> {
        let has_alias = |&index: &usize| self.modules[index].values("alias").any(|it| it == name);
        match self.by_name.get(&name_of(name)) {
            Some(&index) => vec![index],
            None => (0..self.modules.len()).filter(has_alias).collect(),
        }
    }

    fn visit(
        &self,
        index: usize,
        with_soft: bool,
        seen: &mut BTreeSet<usize>,
        order: &mut Vec<usize>,
    ) -> Result<()> {
        if order.contains(&index) || !seen.insert(index) {
            return Ok(());
        }
        let module = &self.modules[index];
        for needed in module.values("depends").flat_map(|list| list.split_terminator(',')) {
            let Some(&needed) = self.by_name.get(&name_of(needed)) else {
                let cause =
                    format!("the kernel module {} needs {needed}, which is absent", module.name);
                bail!(Problem::new(cause).hint("`remove` both or neither"));
            };
            self.visit(needed, with_soft, seen, order)?;
        }
        let soft = module.values("softdep").filter(|_| with_soft).flat_map(|line| {
            line.split_whitespace().skip_while(|it| *it != "pre:").take_while(|it| *it != "post:")
        });
        for helpful in soft.flat_map(|name| self.answering_to(name)) {
            self.visit(helpful, with_soft, seen, order)?;
        }
        order.push(index);
        Ok(())
    }

    /// By the rest of their names after `modules.`.
    fn indexes(&self, built_in_info: &[u8]) -> Result<Vec<(&'static str, Vec<u8>)>> {
        let (mut dependencies, mut aliases) = (Vec::new(), Vec::new());
        let [mut alias_text, mut softdep, mut weakdep, mut devname] = [const { String::new() }; 4];
        for (index, module) in self.modules.iter().enumerate() {
            let (name, mut order) = (&module.name, Vec::new());
            self.visit(index, false, &mut BTreeSet::new(), &mut order)?;
            let needed =
                order.iter().rev().skip(1).map(|&it| format!(" {}", self.modules[it].path));
            dependencies
                .push((name.clone(), format!("{}:{}", module.path, needed.collect::<String>())));
            aliases.extend(module.values("alias").map(|alias| (alias_key(alias), name.clone())));
            alias_text
                .extend(module.values("alias").map(|alias| format!("alias {alias} {name}\n")));
            softdep.extend(module.values("softdep").map(|line| format!("softdep {name} {line}\n")));
            weakdep.extend(module.values("weakdep").map(|line| format!("weakdep {name} {line}\n")));
            devname.extend(device_node(module));
        }
        let dep_text: String = dependencies.iter().map(|(_, line)| format!("{line}\n")).collect();
        let built_in = self.built_in.iter().map(|name| (name.clone(), String::new()));
        let built_in_aliases = module_fields(built_in_info).filter_map(|(key, alias)| {
            Some((alias_key(&alias), name_of(key.strip_suffix(".alias")?)))
        });
        Ok(vec![
            ("dep", dep_text.into()),
            ("dep.bin", kmod_index::encode(dependencies)),
            ("alias", alias_text.into()),
            ("alias.bin", kmod_index::encode(aliases)),
            ("builtin.bin", kmod_index::encode(built_in.collect())),
            ("builtin.alias.bin", kmod_index::encode(built_in_aliases.collect())),
            // kmod insists on this file, which only serves to load a module by one of its symbols.
            ("symbols.bin", kmod_index::encode(Vec::new())),
            ("softdep", softdep.into()),
            ("weakdep", weakdep.into()),
            ("devname", devname.into()),
        ])
    }
}

pub fn index(tree: &mut Tree) -> Result<()> {
    let mut files = Vec::new();
    for kernel in KernelModules::all(tree)? {
        let prefix = format!("{FOLDER}/{}/modules.", kernel.release);
        let info =
            tree.file(&format!("{prefix}builtin.modinfo")).map(Content::bytes).transpose()?;
        let indexes = kernel.indexes(&info.unwrap_or_default())?;
        files.extend(indexes.into_iter().map(|(name, bytes)| (format!("{prefix}{name}"), bytes)));
    }
    files
        .iter()
        .try_for_each(|(path, bytes)| tree.put_derived(path, Inode::file(bytes)?, "module index"))
}

pub fn load_at_boot(tree: &mut Tree, modules: &[Located<Name>]) -> Result<()> {
    if modules.is_empty() {
        return Ok(());
    }
    KernelModules::all(tree)?.iter().try_for_each(|kernel| kernel.load_order(modules).map(drop))?;
    let list: String = modules.iter().map(|name| format!("{}\n", name.value)).collect();
    tree.put_derived("/usr/lib/modules-load.d/kimg-recipe.conf", Inode::file(list)?, "module list")
}

fn name_of(path: &str) -> String {
    let file = path.rsplit('/').next().unwrap_or(path);
    file.split(".ko").next().unwrap_or(file).replace('-', "_")
}

/// kmod looks for `_` in place of `-`, except inside a character range.
fn alias_key(alias: &str) -> String {
    let mut in_range = false;
    let normal = |c| {
        in_range = (in_range || c == '[') && c != ']';
        if c == '-' && !in_range { '_' } else { c }
    };
    alias.chars().map(normal).collect()
}

/// The line of a module that loads when its device is first opened.
fn device_node(module: &Module) -> Option<String> {
    let device = module.values("alias").find_map(|alias| alias.strip_prefix("devname:"))?;
    module.values("alias").find_map(|alias| {
        let [kind, "major", major, minor] = alias.split('-').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (kind, minor) = (kind.chars().next()?, minor.parse::<u32>().ok()?);
        Some(format!("{} {device} {kind}{major}:{minor}\n", module.name))
    })
}
