//! Creates accounts from sysusers.d(5) lines and from the recipe.
//!
//! An id that nobody chose follows from the account's name alone. Adding a package therefore never
//! moves one, and a node's files keep their owners from image to image.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::accounts::{Accounts, Group, User};
use crate::problem::Problem;
use crate::recipe::{self, Located};
use crate::tree::{Inode, Kind, Supplier, SupplierKind, Tree};

const SYSTEM_IDS: Range<u32> = 101..1000;
/// Above those that `useradd` hands out on a node.
const PEOPLE_IDS: Range<u32> = 20_000..60_000;
const NO_LOGIN: &str = "/usr/sbin/nologin";

/// In the order in which they are applied.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verb {
    Group,
    User,
    Member,
}

/// A line's fields, where an empty one stands for the default.
struct Line {
    verb: Verb,
    name: String,
    id: String,
    comment: String,
    home: String,
    shell: String,
}

pub fn apply<'a>(
    tree: &mut Tree,
    more_lines: impl Iterator<Item = &'a str>,
    users: &[Located<recipe::User>],
) -> Result<Accounts> {
    let folders = ["/usr/lib/sysusers.d", "/etc/sysusers.d"].into_iter();
    let files =
        folders.flat_map(|folder| tree.children(folder)).map(|(path, _)| (path.name(), path));
    let mut lines: Vec<_> = users.iter().flat_map(|user| lines_of(user)).collect();
    for (_, path) in files.filter(|it| it.0.ends_with(".conf")).collect::<BTreeMap<_, _>>() {
        let text = tree.text(path)?.unwrap_or_default();
        lines.extend(parse(&text).with_context(|| path.to_string())?);
    }
    for text in more_lines {
        lines.extend(parse(text)?);
    }

    let mut accounts = Accounts::read(tree)?;
    if !lines.is_empty() {
        lines.extend(parse("u root 0 root /root /bin/sh")?);
    }
    // Chosen ids go first, so that they win over derived ones.
    lines.sort_by_key(|line| (!line.id.starts_with(|c: char| c.is_ascii_digit()), line.verb));
    lines.sort_by_key(|line| line.verb == Verb::Member);
    let groups_first = lines.iter().filter(|line| line.verb == Verb::Group);
    groups_first.chain(&lines).try_for_each(|line| accounts.add(line))?;
    if !lines.is_empty() || (tree.get("/etc/passwd").is_none() && !accounts.users.is_empty()) {
        accounts.write(tree)?;
    }
    users.iter().try_for_each(|user| settle_in(tree, &accounts, user))?;
    Ok(accounts)
}

fn parse(text: &str) -> Result<Vec<Line>> {
    let mut lines = Vec::new();
    for line in text.lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with('#')) {
        let words = shlex::split(line).with_context(|| format!("`{line}` leaves a quote open"))?;
        let field =
            |index: usize| words.get(index).filter(|it| *it != "-").cloned().unwrap_or_default();
        let verb = match field(0).as_str() {
            "g" => Verb::Group,
            "u" | "u!" => Verb::User,
            "m" => Verb::Member,
            "r" => continue,
            _ => bail!("`{line}` is not a line of sysusers.d(5)"),
        };
        let [name, id, comment, home, shell] = [1, 2, 3, 4, 5].map(field);
        lines.push(Line { verb, name, id, comment, home, shell });
    }
    Ok(lines)
}

fn lines_of(user: &recipe::User) -> impl Iterator<Item = Line> {
    let name = user.name.to_string();
    let (ids, home, shell) = match user.system {
        true => (SYSTEM_IDS, "/nonexistent".to_owned(), NO_LOGIN),
        false => (PEOPLE_IDS, format!("/home/{name}"), "/bin/bash"),
    };
    let line = move |verb, id| Line {
        verb,
        name: name.clone(),
        id,
        comment: String::new(),
        home: user.home.as_deref().unwrap_or(&home).to_owned(),
        shell: user.shell.as_deref().unwrap_or(shell).to_owned(),
    };
    let account = line(Verb::User, user.uid.unwrap_or(derived_id(&user.name, ids)).to_string());
    [account]
        .into_iter()
        .chain(user.groups.iter().map(move |it| line(Verb::Member, it.to_string())))
}

/// Checks that a recipe's user came out as asked, and gives it its home.
fn settle_in(tree: &mut Tree, accounts: &Accounts, wanted: &Located<recipe::User>) -> Result<()> {
    let User { name, uid, gid, home, .. } = accounts.user(&wanted.name).expect("it was just added");
    if wanted.uid.is_some_and(|wanted| wanted != *uid) {
        bail!(wanted.problem(format!("{name} already exists, as {uid}")).hint("leave `uid` out"));
    }
    if wanted.system && wanted.home.is_none() {
        return Ok(());
    }
    let supplier = Supplier::new(format!("user {name}"), Some(&wanted.place), SupplierKind::Other);
    // A folder that only holds the recipe's files is as good as new.
    if tree.get(home).is_none_or(|node| node.is_folder() && node.supplier.is_the_recipe()) {
        tree.put(
            home,
            Inode { uid: *uid, gid: *gid, ..Inode::new(Kind::Folder, 0o700) },
            &supplier,
        )?;
    }
    Ok(())
}

fn derived_id(name: &str, ids: Range<u32>) -> u32 {
    ids.start + (xxh3_64(name.as_bytes()) % ids.len() as u64) as u32
}

impl Accounts {
    fn add(&mut self, line: &Line) -> Result<()> {
        let Line { name, id, .. } = line;
        match line.verb {
            Verb::Group => drop(self.add_group(name, id.parse().ok())?),
            Verb::Member => {
                check_name(name)?;
                self.add_group(id, None)?.members.insert(name.clone());
            }
            Verb::User if self.user(name).is_some() => {}
            Verb::User => self.add_user(line)?,
        }
        Ok(())
    }

    fn add_user(&mut self, Line { name, id, comment, home, shell, .. }: &Line) -> Result<()> {
        check_name(name)?;
        let is_clean = [comment, home, shell].iter().all(|field| !field.contains([':', '\n']));
        ensure!(is_clean, "the account {name:?} has a colon or a line break in a field");
        let (uid, group) = id.split_once(':').unwrap_or((id, name));
        let uid = uid.parse().unwrap_or(derived_id(name, SYSTEM_IDS));
        if let Some(other) = self.users.iter().find(|user| user.uid == uid) {
            bail!(taken(uid, name, &other.name, 'u'));
        }
        let gid = match self.gid(group) {
            Some(gid) => gid,
            None => self.add_group(group, (group == name).then_some(uid))?.gid,
        };
        let or =
            |field: &str, default: &str| if field.is_empty() { default } else { field }.to_owned();
        let (name, comment) = (name.clone(), comment.clone());
        self.users.push(User {
            name,
            uid,
            gid,
            comment,
            home: or(home, "/"),
            shell: or(shell, NO_LOGIN),
        });
        Ok(())
    }

    fn add_group(&mut self, name: &str, gid: Option<u32>) -> Result<&mut Group> {
        if let Some(index) = self.groups.iter().position(|group| group.name == name) {
            return Ok(&mut self.groups[index]);
        }
        check_name(name)?;
        let gid = gid.unwrap_or(derived_id(name, SYSTEM_IDS));
        if let Some(other) = self.groups.iter().find(|group| group.gid == gid) {
            bail!(taken(gid, name, &other.name, 'g'));
        }
        Ok(self.groups.push_mut(Group { name: name.to_owned(), gid, members: [].into() }))
    }
}

/// These would end a name early in /etc/passwd or /etc/group, or make its line a comment.
fn check_name(name: &str) -> Result<()> {
    let is_sound = !name.is_empty() && !name.contains([':', ',', '#', '\n']);
    ensure!(is_sound, "the name {name:?} is empty, or has a colon, a comma, a # or a line break");
    Ok(())
}

fn taken(id: u32, name: &str, other: &str, verb: char) -> Problem {
    Problem::new(format!("{name} and {other} both come to the id {id}")).hint(format!(
        "give the one that is new to this image a free id: `uid` under [[user]], or a line \
         `{verb} NAME ID` in a [[file]] /etc/sysusers.d/ids.conf"
    ))
}
