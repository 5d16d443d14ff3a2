//! Runs a step as the root of namespaces of its own, where it sees the tree and nothing else.
//!
//! Only a process with one thread may leave its user namespace, and only its children enter the
//! new PID namespace. So kimg runs itself twice: once to isolate, once to enter the tree.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{getegid, geteuid, getpid, pivot_root, sethostname};

use crate::problem::Problem;
use crate::recipe::Process;
use crate::tree::EPOCH;

/// Folders that a step finds mounted. What it writes there is not kept.
pub const MOUNTS: [&str; 4] = ["/dev", "/proc", "/run", "/tmp"];

#[derive(clap::Args)]
pub struct Args {
    root: PathBuf,
    script: String,
}

pub(super) fn run(root: &Path, script: &str) -> Result<ExitStatus> {
    let mut kimg = Command::new("/proc/self/exe");
    kimg.args(["sandbox", "--"]).arg(root).arg(script);
    Ok(kimg.stdin(Stdio::null()).stdout(std::io::stderr()).status()?)
}

/// The hidden command `kimg sandbox`.
pub fn main(Args { root, script }: Args) -> Result<ExitStatus> {
    let is_isolated = getpid().as_raw() == 1;
    if !is_isolated {
        let hint = "allow unprivileged user namespaces on this machine, or build as root";
        isolate().context(Problem::new("cannot make the step's namespaces").hint(hint))?;
    }
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    if !is_isolated {
        return run(&root, &script);
    }
    enter(&root).context("cannot enter the tree")?;
    let error = Command::new("/bin/sh")
        .args(["-e", "-c", "--", &script])
        .env_clear()
        .envs([("HOME", "/root"), ("LANG", "C.UTF-8"), ("TZ", "UTC")])
        .env("PATH", Process::default().search_path())
        .env("DEBIAN_FRONTEND", "noninteractive")
        .env("SOURCE_DATE_EPOCH", EPOCH.to_string())
        .exec();
    Err(error).context("cannot run the image's /bin/sh")
}

fn isolate() -> Result<()> {
    let (uid, gid) = (geteuid(), getegid());
    unshare(
        CloneFlags::CLONE_NEWUSER
            | CloneFlags::CLONE_NEWNS
            | CloneFlags::CLONE_NEWNET
            | CloneFlags::CLONE_NEWPID
            | CloneFlags::CLONE_NEWUTS
            | CloneFlags::CLONE_NEWIPC,
    )?;
    fs_err::write("/proc/self/setgroups", "deny")?;
    fs_err::write("/proc/self/uid_map", format!("0 {uid} 1"))?;
    fs_err::write("/proc/self/gid_map", format!("0 {gid} 1"))?;
    Ok(sethostname("kimg")?)
}

fn enter(root: &Path) -> Result<()> {
    const NONE: Option<&str> = None;
    let bind = |from: &Path, to: &Path| mount(Some(from), to, NONE, MsFlags::MS_BIND, NONE);
    let fresh = |kind, folder: &str, flags| mount(Some(kind), folder, Some(kind), flags, NONE);
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
    bind(root, root)?;
    std::env::set_current_dir(root)?;
    // Read-only, or a step of a build run by root could change the machine's kernel settings.
    fresh("proc", "proc", MsFlags::MS_RDONLY)?;
    ["dev", "run", "tmp"].into_iter().try_for_each(|it| fresh("tmpfs", it, MsFlags::empty()))?;
    for device in ["dev/null", "dev/zero", "dev/full", "dev/random", "dev/urandom"] {
        fs_err::File::create(device)?;
        bind(&Path::new("/").join(device), device.as_ref())?;
    }
    for (name, number) in [("fd", ""), ("stdin", "0"), ("stdout", "1"), ("stderr", "2")] {
        fs_err::os::unix::fs::symlink(format!("/proc/self/fd/{number}"), format!("dev/{name}"))?;
    }
    pivot_root(".", ".")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    umask(Mode::from_bits_truncate(0o022));
    Ok(std::env::set_current_dir("/")?)
}
