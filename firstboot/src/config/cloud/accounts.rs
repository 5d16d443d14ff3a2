//! `users`, `groups` and SSH keys.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;

use super::{Hidden, NodePath};
use crate::config::yaml::{Field, FromField, Line, Name, Word};

/// The default user is that of Debian's own cloud images.
const DEFAULT_NAME: &str = "debian";
const DEFAULT_GROUPS: &str = "adm audio cdrom dialout dip floppy netdev plugdev sudo video";

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Accounts {
    /// Each group's members.
    pub groups: BTreeMap<Name, BTreeSet<Name>>,
    users: Vec<User>,
    /// Who gets the platform's keys and `keys`.
    key_holders: Vec<Name>,
    keys: Vec<Line>,
    /// Whether the default user is there only because `users` is not.
    is_implied: bool,
    /// Files of /etc/ssh, by name.
    pub host_keys: BTreeMap<String, Hidden>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct User {
    pub name: Name,
    pub uid: Option<u32>,
    pub gecos: Option<Line>,
    pub homedir: Option<NodePath>,
    pub shell: Option<NodePath>,
    pub primary_group: Option<Name>,
    pub groups: BTreeSet<Name>,
    pub expiredate: Option<Word>,
    pub inactive: Option<Word>,
    pub system: bool,
    pub no_create_home: bool,
    pub no_user_group: bool,
    pub password: Option<Password>,
    pub lock_passwd: bool,
    pub sudo: Vec<Line>,
    pub ssh_authorized_keys: Vec<Line>,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Password {
    #[serde(skip)]
    pub text: Line,
    pub is_hashed: bool,
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

/// An SSH key from the platform, which may say whose it is.
#[derive(Clone, Debug, PartialEq)]
pub struct PlatformKey {
    pub user: Option<String>,
    pub key: Line,
}

impl Accounts {
    /// The users to make. Unlike cloud-init, no default user is made unasked if it has no key.
    pub fn users(&self, platform_keys: &[PlatformKey]) -> Vec<User> {
        let mut users = self.users.clone();
        for user in users.iter_mut().filter(|user| self.key_holders.contains(&user.name)) {
            let is_theirs = |key: &&PlatformKey| {
                key.user.as_deref().is_none_or(|name| name == "cloudinit" || *name == *user.name)
            };
            let offered = platform_keys.iter().filter(is_theirs).map(|it| it.key.clone());
            let keys: Vec<_> = offered.chain(self.keys.clone()).collect();
            user.ssh_authorized_keys.extend(keys);
        }
        users.retain(|user| !self.is_implied || !user.ssh_authorized_keys.is_empty());
        users
    }
}

impl FromField for Accounts {
    fn from_field(root: &Field) -> Result<Self> {
        let (list, renamed) = (root.get("users"), root.get("user"));
        let is_implied = !list.is_given() && !renamed.is_given();
        let (mut users, mut wants_default) = (Vec::<User>::new(), !list.is_given());
        for item in list.items() {
            if item.value.get("snapuser").is_some() {
                item.get("snapuser").refuse("there are no snap users: give the user a `name`");
            } else if item.value.is_object() {
                users.push(item.read()?);
            } else {
                users.extend(names(&item)?.into_iter().map(User::named));
            }
            wants_default |= users.extract_if(.., |user| &*user.name == "default").count() > 0;
        }

        let mut key_holders = Vec::new();
        if wants_default || renamed.is_given() {
            let default = User::default_from(&renamed, &mut users)?;
            key_holders.push(default.name.clone());
            users.push(default);
        }
        if root.is_off("disable_root")? {
            key_holders.push(name("root"));
            if users.iter().all(|user| &*user.name != "root") {
                users.push(User { lock_passwd: false, ..User::named(name("root")) });
            }
        }
        let keys = root.get("ssh_authorized_keys");
        if keys.is_given() && key_holders.is_empty() {
            keys.refuse("add `default` to `users`, or list the keys under a user");
        }
        if root.is_on("ssh_pwauth")? {
            root.get("ssh_pwauth").refuse("SSH takes keys only: use `ssh_authorized_keys`");
        }
        Ok(Self {
            groups: groups(&root.get("groups"))?,
            users,
            key_holders,
            keys: keys.read()?,
            is_implied,
            host_keys: host_keys(&root.get("ssh_keys"))?,
        })
    }
}

impl User {
    fn named(name: Name) -> Self {
        Self {
            name,
            uid: None,
            gecos: None,
            homedir: None,
            shell: None,
            primary_group: None,
            groups: BTreeSet::new(),
            expiredate: None,
            inactive: None,
            system: false,
            no_create_home: false,
            no_user_group: false,
            password: None,
            lock_passwd: true,
            sudo: Vec::new(),
            ssh_authorized_keys: Vec::new(),
        }
    }

    /// The default user, as the key `user` or a namesake among `listed` alters it.
    fn default_from(given: &Field, listed: &mut Vec<Self>) -> Result<Self> {
        let mut user = match given.value {
            Value::Object(_) => given.read()?,
            _ => {
                let name = given.read::<Option<Name>>()?.unwrap_or(name(DEFAULT_NAME));
                let namesake = listed.iter().position(|user| user.name == name);
                namesake.map_or(Self::named(name), |index| listed.remove(index))
            }
        };
        if given.value.get("groups").is_none() {
            user.groups.extend(DEFAULT_GROUPS.split(' ').map(name));
        }
        if given.value.get("sudo").is_none() && user.sudo.is_empty() {
            user.sudo.extend(Line::new("ALL=(ALL) NOPASSWD:ALL"));
        }
        user.gecos = user.gecos.or(Line::new("Debian"));
        user.shell = user.shell.or(NodePath::new("/bin/bash"));
        Ok(user)
    }
}

impl FromField for User {
    fn from_field(field: &Field) -> Result<Self> {
        let hashed = field.any(&["hashed_passwd", "passwd"]).read::<Option<Line>>()?;
        let plain = field.take::<Option<Line>>("plain_text_passwd")?;
        let is_hashed = hashed.is_some();
        let sudo = field.get("sudo");
        let has_no_rules = sudo.read_if_it_is() == Some(false);
        Ok(Self {
            name: field.take("name")?,
            uid: field.take("uid")?,
            gecos: field.take("gecos")?,
            homedir: field.take("homedir")?,
            shell: field.take("shell")?,
            primary_group: field.take("primary_group")?,
            groups: names(&field.get("groups"))?.into_iter().collect(),
            expiredate: field.take("expiredate")?,
            inactive: field.take("inactive")?,
            system: field.is_on("system")?,
            no_create_home: field.is_on("no_create_home")?,
            no_user_group: field.is_on("no_user_group")?,
            password: hashed.or(plain).map(|text| Password { text, is_hashed }),
            lock_passwd: !field.is_off("lock_passwd")?,
            sudo: if has_no_rules { Vec::new() } else { sudo.read()? },
            ssh_authorized_keys: field.take("ssh_authorized_keys")?,
        })
    }
}

fn name(known: &str) -> Name {
    Name::new(known).expect("a valid name")
}

/// A list of names, or names with commas between.
fn names(field: &Field) -> Result<Vec<Name>> {
    let split = |text: &str| -> Option<Vec<Name>> {
        text.split(',').filter(|name| !name.trim().is_empty()).map(Name::new).collect()
    };
    let lists = field
        .items()
        .into_iter()
        .map(|item| item.text_as("names of letters, digits and `._-`", split));
    Ok(lists.collect::<Result<Vec<_>>>()?.concat())
}

fn groups(list: &Field) -> Result<BTreeMap<Name, BTreeSet<Name>>> {
    let mut groups = BTreeMap::<_, BTreeSet<_>>::new();
    for item in list.items() {
        if item.value.is_object() {
            for (group, members) in item.entries()? {
                let group =
                    Name::new(group).ok_or_else(|| members.invalid("is no group's name"))?;
                groups.entry(group).or_default().extend(names(&members)?);
            }
        } else {
            for group in names(&item)? {
                groups.entry(group).or_default();
            }
        }
    }
    Ok(groups)
}

fn host_keys(field: &Field) -> Result<BTreeMap<String, Hidden>> {
    let mut files = BTreeMap::new();
    for kind in ["ecdsa", "ed25519", "rsa"] {
        for (half, suffix) in [("private", ""), ("public", ".pub")] {
            if let Some(key) = field.take::<Option<String>>(&format!("{kind}_{half}"))? {
                let content = Hidden(format!("{}\n", key.trim()).into());
                files.insert(format!("ssh_host_{kind}_key{suffix}"), content);
            }
        }
    }
    Ok(files)
}
