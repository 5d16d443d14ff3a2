//! Users and groups, through the image's own tools.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::cloud::{Accounts, Password, User};
use kimg_firstboot::config::yaml::Name;

use super::files::install;
use crate::system::{self, PRIVATE};

/// The keys that each user was last given.
const GIVEN_KEYS: &str = "/var/lib/kimg/ssh-keys.v1.json";
const SUDO_RULES: &str = "/etc/sudoers.d/90-kimg";

pub fn add_groups(accounts: &Accounts) -> Result<()> {
    accounts.groups.keys().try_for_each(add_group)
}

pub fn add_members(accounts: &Accounts) -> Result<()> {
    for (group, members) in &accounts.groups {
        for member in members {
            system::run("usermod", &["--append", "--groups", group, member])?;
        }
    }
    Ok(())
}

fn add_group(name: &Name) -> Result<()> {
    system::run("groupadd", &["--force", name]).map(drop)
}

/// As with cloud-init, a user that exists is only given its password.
pub fn add_user(user: &User) -> Result<()> {
    let entry = || system::run("getent", &["passwd", &user.name]);
    if entry().is_err() {
        user.groups.iter().chain(&user.primary_group).try_for_each(add_group)?;
        let has_namesake = system::run("getent", &["group", &user.name]).is_ok();
        let arguments = useradd_arguments(user, has_namesake);
        system::run("useradd", &arguments.iter().map(String::as_str).collect::<Vec<_>>())?;
    }
    if let Some(password) = &user.password {
        set_password(&user.name, password)?;
    }
    if user.lock_passwd {
        system::run("usermod", &["--lock", &user.name])?;
    }
    Ok(())
}

/// Gives each user its rules, and takes them from all others that had some.
pub fn grant_sudo(users: &[User]) -> Result<()> {
    let rules_of = |user: &User| {
        let rules = user.sudo.iter().map(|rule| format!("\"{}\" {rule}\n", user.name));
        rules.collect::<String>()
    };
    let rules: String = users.iter().map(rules_of).collect();
    if system::read_if_present(SUDO_RULES)?.unwrap_or_default() == rules.as_bytes() {
        return Ok(());
    }
    install(SUDO_RULES, rules.as_bytes(), 0o440, None)
}

/// `has_namesake` says that a group has its name, at which useradd would stop.
fn useradd_arguments(user: &User, has_namesake: bool) -> Vec<String> {
    let groups: Vec<&str> = user.groups.iter().map(|group| &**group).collect();
    let own_group = (has_namesake && !user.no_user_group).then_some(&user.name);
    let options = [
        ("uid", user.uid.map(|uid| uid.to_string())),
        ("gid", user.primary_group.as_ref().or(own_group).map(ToString::to_string)),
        ("groups", Some(groups.join(",")).filter(|list| !list.is_empty())),
        ("comment", user.gecos.as_ref().map(ToString::to_string)),
        ("home-dir", user.homedir.as_ref().map(|path| path.as_str().into())),
        ("shell", user.shell.as_ref().map(|path| path.as_str().into())),
        ("expiredate", user.expiredate.as_ref().map(ToString::to_string)),
        ("inactive", user.inactive.as_ref().map(ToString::to_string)),
    ];
    let switches = [
        ("--system", user.system),
        ("--no-user-group", user.no_user_group),
        ("--create-home", !user.system && !user.no_create_home),
    ];
    let options =
        options.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?)));
    let switches = switches.into_iter().filter(|(_, is_on)| *is_on).map(|(name, _)| name.into());
    options.chain(switches).chain([user.name.to_string()]).collect()
}

/// Through a pipe, since arguments show in the list of processes.
fn set_password(name: &Name, password: &Password) -> Result<()> {
    let mut command = Command::new("chpasswd");
    command.args(password.is_hashed.then_some("--encrypted")).stdin(Stdio::piped());
    let mut child = command.spawn().context("cannot run chpasswd")?;
    writeln!(child.stdin.take().expect("it is piped"), "{name}:{}", password.text)?;
    ensure!(child.wait()?.success(), "chpasswd refused the password");
    Ok(())
}

/// Adds the keys that are new, and takes away those that are no longer given. Others stay.
pub fn authorise_all(users: &[User]) -> Result<()> {
    let keys_of = |user: &User| user.ssh_authorized_keys.iter().map(ToString::to_string).collect();
    let holders = users.iter().filter(|user| !user.ssh_authorized_keys.is_empty());
    let given: BTreeMap<String, Vec<String>> =
        holders.map(|it| (it.name.to_string(), keys_of(it))).collect();
    let before: BTreeMap<String, Vec<String>> = system::load(GIVEN_KEYS)?.unwrap_or_default();
    if given == before {
        return Ok(());
    }
    let outcomes: Vec<_> = Iterator::collect(before.keys().chain(given.keys()).map(|name| {
        let [old, new] = [&before, &given].map(|keys| keys.get(name).map_or(&[][..], |it| it));
        // A user who has been deleted has nothing left to take away.
        authorise(name, old, new).or_else(|error| {
            if new.is_empty() && home_of(name).is_err() { Ok(()) } else { Err(error) }
        })
    }));
    outcomes.into_iter().collect::<Result<()>>()?;
    system::write_durably(GIVEN_KEYS, serde_json::to_vec(&given)?, PRIVATE)
}

fn home_of(user: &str) -> Result<String> {
    Ok(system::run("getent", &["passwd", user])?
        .split(':')
        .nth(5)
        .context("it has no home")?
        .into())
}

fn authorise(user: &str, old: &[String], new: &[String]) -> Result<()> {
    let folder = format!("{}/.ssh", home_of(user)?);
    system::run("install", &["--directory", "--mode=700", "--owner", user, &folder])?;
    let path = format!("{folder}/authorized_keys");
    let present = system::read_if_present(&path)?.unwrap_or_default();
    let present = String::from_utf8_lossy(&present);
    let others = present.lines().filter(|line| !old.iter().chain(new).any(|key| key == line));
    let text: String =
        others.chain(new.iter().map(String::as_str)).flat_map(|it| [it, "\n"]).collect();
    install(&path, text.as_bytes(), PRIVATE, Some(&format!("{user}:")))
}
