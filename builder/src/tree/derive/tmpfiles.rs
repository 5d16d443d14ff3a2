//! Applies the lines of tmpfiles.d(5) that shape an image. No file is replaced, and
//! systemd applies all lines again at boot.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::Accounts;
use crate::path::ImagePath;
use crate::tree::{Inode, Kind, Node, Supplier, Tree};

/// What is mounted anew at each boot.
const VOLATILE: [&str; 5] = ["/dev", "/proc", "/run", "/sys", "/tmp"];

pub fn apply(tree: &mut Tree, accounts: &Accounts, lines: &str, by: &Arc<Supplier>) -> Result<()> {
    let lines = lines.lines().map(str::trim).filter(|line| !line.starts_with('#'));
    for line in lines.filter(|line| !line.contains('%')) {
        apply_line(tree, accounts, line, by).with_context(|| format!("`{line}`"))?;
    }
    Ok(())
}

fn apply_line(tree: &mut Tree, accounts: &Accounts, line: &str, by: &Arc<Supplier>) -> Result<()> {
    let mut rest = line;
    let [kind, path, mode, user, group, _age] = std::array::from_fn(|_| {
        let (field, after) = rest.split_once([' ', '\t']).unwrap_or((rest, ""));
        rest = after.trim_start();
        Some(field).filter(|field| !matches!(*field, "" | "-"))
    });
    let argument = Some(rest).filter(|argument| !matches!(*argument, "" | "-"));
    let (Some(kind), Some(path)) = (kind, path) else { return Ok(()) };
    let path = tree.locate(&ImagePath::new(path)?)?;
    if VOLATILE.iter().any(|folder| path.is_within(folder)) {
        return Ok(());
    }

    let new = match (kind.trim_end_matches(['+', '-', '=', '$']), argument) {
        ("d" | "D" | "v" | "q" | "Q", _) => Some(Inode::folder()),
        ("f", text) => Some(Inode::file(text.unwrap_or_default().replace("\\n", "\n"))?),
        ("L", Some(target)) => Some(Inode::symlink(target)),
        ("C", Some(source)) => tree.file(source).cloned().map(Inode::holding),
        ("z" | "Z", _) => None,
        _ => return Ok(()),
    };
    if let Some(new) = new {
        let is_empty_folder =
            |node: &Node| node.is_folder() && tree.children(&path).next().is_none();
        if kind == "L+" && tree.get(&path).is_some_and(is_empty_folder) {
            tree.remove(&path);
        }
        tree.put_new(&path, new, by)?;
    }

    // `:` and `~` soften a field, in ways that make no difference to a new file.
    let [mode, user, group] =
        [mode, user, group].map(|it| Some(it?.trim_start_matches([':', '~'])));
    let mode = mode.map(|mode| u16::from_str_radix(mode, 8)).transpose()?;
    ensure!(mode <= Some(0o7777), "a mode is at most 7777");
    let uid = user.map(|name| accounts.uid(name));
    let gid = group.map(|name| accounts.gid(name));
    // An image without Debian's base accounts may lack the ones named.
    let (uid, gid) = (uid.flatten(), gid.flatten());
    tree.edit(&path, |inode| {
        if !matches!(inode.kind, Kind::Symlink(_)) {
            inode.mode = mode.unwrap_or(inode.mode);
        }
        (inode.uid, inode.gid) = (uid.unwrap_or(inode.uid), gid.unwrap_or(inode.gid));
    });
    Ok(())
}
