//! The users and groups of a tree, and the four files that hold them.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use crate::problem::Problem;
use crate::recipe::{Body, File, Located};
use crate::tree::{Inode, Supplier, Tree};

#[derive(Default)]
pub struct Accounts {
    pub(super) users: Vec<User>,
    pub(super) groups: Vec<Group>,
}

pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub comment: String,
    pub home: String,
    pub shell: String,
}

pub struct Group {
    pub name: String,
    pub gid: u32,
    pub members: BTreeSet<String>,
}

impl Accounts {
    /// Those of the tree's own files, or else Debian's initial ones.
    pub fn read(tree: &Tree) -> Result<Self> {
        let text = |name| -> Result<String> {
            let initial = tree.text(&format!("/usr/share/base-passwd/{name}.master"))?;
            Ok(tree.text(&format!("/etc/{name}"))?.or(initial).unwrap_or_default())
        };
        Ok(Self {
            users: rows(&text("passwd")?, User::parse).context("/etc/passwd")?,
            groups: rows(&text("group")?, Group::parse).context("/etc/group")?,
        })
    }

    pub fn user(&self, name: &str) -> Option<&User> {
        self.users.iter().find(|user| user.name == name)
    }

    pub fn uid(&self, name: &str) -> Option<u32> {
        self.user(name).map(|user| user.uid).or_else(|| plain_id(name))
    }

    pub fn gid(&self, name: &str) -> Option<u32> {
        let group = self.groups.iter().find(|group| group.name == name);
        group.map(|group| group.gid).or_else(|| plain_id(name))
    }

    /// No account has a password, and nothing here has a date.
    pub(super) fn write(&self, tree: &mut Tree) -> Result<()> {
        let (mut passwd, mut shadow) = (String::new(), String::new());
        for User { name, uid, gid, comment, home, shell } in &self.users {
            passwd += &format!("{name}:x:{uid}:{gid}:{comment}:{home}:{shell}\n");
            shadow += &format!("{name}:*:::::::\n");
        }
        let (mut group, mut gshadow) = (String::new(), String::new());
        for Group { name, gid, members } in &self.groups {
            let members = members.iter().cloned().collect::<Vec<_>>().join(",");
            group += &format!("{name}:x:{gid}:{members}\n");
            gshadow += &format!("{name}:*::{members}\n");
        }
        let supplier = Supplier::derived("accounts");
        tree.put("/etc/passwd", Inode::file(passwd)?, &supplier)?;
        tree.put("/etc/group", Inode::file(group)?, &supplier)?;
        let gid = self.gid("shadow").unwrap_or(0);
        for (path, text) in [("/etc/shadow", shadow), ("/etc/gshadow", gshadow)] {
            tree.put_derived(path, Inode { mode: 0o640, gid, ..Inode::file(text)? }, "accounts")?;
        }
        Ok(())
    }

    /// Applies each `owner`, which may name an account that did not exist when the file was placed.
    pub(super) fn give_files(&self, tree: &mut Tree, files: &[Located<File>]) -> Result<()> {
        for (file, owner) in files.iter().filter_map(|file| Some((file, file.owner.as_ref()?))) {
            let ids = match owner.split_once(':') {
                Some((user, group)) => self.uid(user).zip(self.gid(group)),
                None => self.uid(owner).map(|uid| (uid, self.user(owner).map_or(uid, |it| it.gid))),
            };
            let (uid, gid) = ids.ok_or_else(|| {
                let hint = "write `user` or `user:group`, and add the account with [[user]]";
                Problem::new(format!("the image has no account `{owner}`"))
                    .at(&file.place)
                    .hint(hint)
            })?;
            let is_own = |supplier: &Supplier| supplier.place.as_ref() == Some(&file.place);
            let held = tree.descendants(&file.path).filter(|(_, node)| is_own(&node.supplier));
            let mut paths: Vec<_> = held.map(|(path, _)| path.clone()).collect();
            // A folder that files merely join, like /etc, keeps its owner.
            let is_folder_entry = matches!(file.body, Body::Folder);
            if tree.get(&file.path).is_some_and(|node| is_folder_entry || is_own(&node.supplier)) {
                paths.push(file.path.clone());
            }
            paths.iter().for_each(|path| tree.edit(path, |it| (it.uid, it.gid) = (uid, gid)));
        }
        Ok(())
    }
}

fn plain_id(name: &str) -> Option<u32> {
    if name == "root" { Some(0) } else { name.parse().ok() }
}

fn rows<T>(text: &str, parse: fn(&[&str]) -> Option<T>) -> Result<Vec<T>> {
    let lines =
        text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty() && !line.starts_with('#'));
    let row = |(line, number): (&str, usize)| {
        parse(&line.split(':').collect::<Vec<_>>())
            .with_context(|| format!("line {number} is malformed"))
    };
    lines.map(row).collect()
}

impl User {
    fn parse(fields: &[&str]) -> Option<Self> {
        let &[name, _, uid, gid, comment, home, shell] = fields else { return None };
        let [name, comment, home, shell] = [name, comment, home, shell].map(str::to_owned);
        Some(Self { name, uid: uid.parse().ok()?, gid: gid.parse().ok()?, comment, home, shell })
    }
}

impl Group {
    fn parse(fields: &[&str]) -> Option<Self> {
        let &[name, _, gid, members] = fields else { return None };
        let members = members.split_terminator(',').map(str::to_owned).collect();
        Some(Self { name: name.to_owned(), gid: gid.parse().ok()?, members })
    }
}
