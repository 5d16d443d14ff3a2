//! Users and groups, through the image's own tools.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::cloud::{Accounts, Password, User};
use kimg_firstboot::config::yaml::Name;

use super::files::install;
use crate::system::{self, PRIVATE};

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

/// As with cloud-init, a user that exists is only given its password, rules and keys.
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
    if !user.sudo.is_empty() {
        let rules: String =
            user.sudo.iter().map(|rule| format!("\"{}\" {rule}\n", user.name)).collect();
        // sudo skips a file with a dot in its name.
        let path = format!("/etc/sudoers.d/90-kimg-{}", user.name.replace('.', "+"));
        install(&path, rules.as_bytes(), 0o440, None)?;
    }
    if !user.ssh_authorized_keys.is_empty() {
        authorise(user, entry()?.split(':').nth(5).context("it has no home")?)?;
    }
    Ok(())
}

/// `has_namesake` says that a group has its name, at which useradd would stop.
fn useradd_arguments(user: &User, has_namesake: bool) -> Vec<String> {
    let groups: Vec<&str> = user.groups.iter().map(|group| &**group).collect();
    let own_group = Some(&user.name).filter(|_| has_namesake && !user.no_user_group);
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

fn authorise(user: &User, home: &str) -> Result<()> {
    let (folder, owner) = (format!("{home}/.ssh"), format!("{}:", user.name));
    system::run("install", &["--directory", "--mode=700", "--owner", &user.name, &folder])?;
    let path = format!("{folder}/authorized_keys");
    let present = system::read_if_present(&path)?.unwrap_or_default();
    let present = String::from_utf8_lossy(&present);
    let mut lines: Vec<&str> = present.lines().collect();
    for key in &user.ssh_authorized_keys {
        if !lines.contains(&&**key) {
            lines.push(key);
        }
    }
    install(&path, (lines.join("\n") + "\n").as_bytes(), PRIVATE, Some(&owner))
}
