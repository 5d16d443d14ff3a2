//! Does the work of `ldconfig`: a link for each soname, and the loader's cache.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Context, Result};

use crate::content::{Content, Role};
use crate::recipe::Arch;
use crate::tree::{Inode, Supplier, Tree};

const HEADER_LEN: usize = 48;
const ENTRY_LEN: usize = 24;

/// Where the loader looks, in order.
pub fn folders(tree: &Tree, arch: Arch) -> Result<Vec<String>> {
    let mut listed = tree.text("/etc/ld.so.conf")?.unwrap_or_default();
    for (path, _) in tree.children("/etc/ld.so.conf.d").filter(|it| it.0.ends_with(".conf")) {
        listed.extend(["\n", &tree.text(path)?.unwrap_or_default()]);
    }
    let triplet = arch.names().triplet;
    listed += &format!("\n/lib/{triplet}\n/usr/lib/{triplet}\n/lib\n/usr/lib\n");
    let folders = listed.lines().filter_map(|line| line.split('#').next()).map(str::trim);
    Ok(folders.filter(|folder| folder.starts_with('/')).map(str::to_owned).collect())
}

pub fn index(tree: &mut Tree, arch: Arch) -> Result<()> {
    if tree.get("/etc/ld.so.conf").is_none() {
        return Ok(());
    }
    let mut paths = BTreeMap::new();
    for folder in folders(tree, arch)? {
        let mut newest = BTreeMap::new();
        let mut files: Vec<_> = tree.children(&folder).map(|(path, _)| path).collect();
        files.retain(|path| path.name().starts_with('l') && path.name().contains(".so"));
        files.sort_by_cached_key(|path| natural(path.name()));
        for path in files {
            if let Some(Role::Elf(library)) = tree.file(path).map(Content::role)
                && library.machine == arch.names().elf_machine
            {
                let soname = library.soname.as_deref().filter(|soname| !soname.contains('/'));
                // A link like `libz.so` goes by its own name.
                let is_link =
                    path.ends_with(".so") && tree.get(path).is_some_and(|it| it.link().is_some());
                let soname = soname.filter(|soname| !(is_link && soname.starts_with(path.name())));
                newest.insert(soname.unwrap_or(path.name()).to_owned(), path.name().to_owned());
            }
        }
        for (soname, file) in newest {
            let path = format!("{folder}/{soname}");
            tree.put_new(&path, Inode::symlink(file), &Supplier::derived("library cache"))?;
            paths.entry(soname).or_insert(path);
        }
    }
    tree.put_derived("/etc/ld.so.cache", Inode::file(cache(paths, arch)?)?, "library cache")
}

/// The loader's order: numbers compare as numbers, and after any other character.
fn natural(name: &str) -> Vec<(bool, u64)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
    let number = |digits| str::from_utf8(digits).ok()?.parse().ok();
    runs.map(|run| number(run).map_or((false, run[0].into()), |number| (true, number))).collect()
}

fn cache(paths: BTreeMap<String, String>, arch: Arch) -> Result<Vec<u8>> {
    let mut paths: Vec<_> = paths.into_iter().collect();
    paths.sort_by_cached_key(|(soname, _)| Reverse(natural(soname)));
    let word =
        |number: usize| u32::try_from(number).map(u32::to_le_bytes).context("too many libraries");
    let (mut entries, mut strings) = (Vec::new(), String::new());
    for (soname, path) in &paths {
        let start = HEADER_LEN + ENTRY_LEN * paths.len() + strings.len();
        strings.extend([path, "\0"]);
        entries.extend(arch.names().ld_cache_flags.to_le_bytes());
        entries.extend(word(start + path.len() - soname.len())?);
        entries.extend(word(start)?);
        entries.extend([0; 12]);
    }
    const LITTLE_ENDIAN: u8 = 2;
    let mut cache = b"glibc-ld.so.cache1.1".to_vec();
    cache.extend([word(paths.len())?, word(strings.len())?].concat());
    cache.push(LITTLE_ENDIAN);
    cache.resize(HEADER_LEN, 0);
    Ok([cache, entries, strings.into_bytes()].concat())
}
