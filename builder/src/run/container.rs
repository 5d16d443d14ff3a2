//! A node as a container: the image's read-only root under runc, with a folder for its state.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::{Result, bail};
use caps::{CapSet, Capability};
use kimg_firstboot::config::API_PORT;
use kimg_firstboot::layout::{AGENT, SEED_FOLDER, STATE};
use kimg_firstboot::remote;
use nix::fcntl::OFlag;
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};
use walkdir::WalkDir;

use super::console::relay;
use super::doors::{self, Doors};
use super::firmware::{self, Boot};
use super::lab::{Lab, Node};
use super::process::{StopRequest, Supervisor, complete, require};
use super::switch::{DNS_SERVER, Switch, apart};
use super::timeline::Message;
use crate::problem::Problem;
use crate::process::background;

/// How runc exits after its container reboots: the kernel ends that init with SIGHUP.
const REBOOTED: i32 = 128 + 1;

/// The capabilities that would only serve to change the host, or to read its kernel's log.
const WITHHELD: [Capability; 9] = [
    Capability::CAP_AUDIT_CONTROL,
    Capability::CAP_AUDIT_READ,
    Capability::CAP_MAC_ADMIN,
    Capability::CAP_MAC_OVERRIDE,
    Capability::CAP_SYSLOG,
    Capability::CAP_SYS_MODULE,
    Capability::CAP_SYS_RAWIO,
    Capability::CAP_SYS_TIME,
    Capability::CAP_WAKE_ALARM,
];

pub fn start(
    root: &Path,
    lab: &Lab,
    Doors { apis, agents }: Doors,
    internet: bool,
    sender: &Sender<Message>,
) -> Result<Vec<Supervisor>> {
    if !root.join(&AGENT[1..]).exists() {
        let hint = "let the recipe extend kimg:base or kimg:lab";
        bail!(Problem::new(format!("the image has no {AGENT}, so it cannot boot")).hint(hint));
    }
    require(&[("runc", "runc"), ("ip", "iproute2"), ("unshare", "util-linux")])?;
    if internet {
        require(&[("slirp4netns", "slirp4netns")])?;
    }
    let switch = Arc::new(Switch::new(internet)?);
    for (door, servers) in apis {
        let servers: Vec<_> = servers.into_iter().map(|server| (server, API_PORT).into()).collect();
        switch.attach(move || doors::lead_to_api(&door, &servers));
    }
    let nodes = lab.nodes.clone();
    let locate = move |host: &str| {
        let named = nodes.iter().find(|node| host.split('.').next() == Some(&node.name));
        Ok((named.map_or_else(|| host.parse(), |node| Ok(node.address))?, remote::PORT).into())
    };
    switch.attach(move || doors::lead_to_agents(&agents, locate));

    let start = |node| {
        let (console, terminal) = open_console()?;
        let container = Container::create(root, lab, node, &terminal, internet)?;
        let (relay, switch) = (relay(node, console, sender.clone()), switch.clone());
        Ok(Supervisor::spawn(node, sender.clone(), move |mut stop| {
            let end = container.run(&switch, &mut stop);
            // The node's last words come before the news of its end.
            drop(container);
            let _ = relay.join();
            end
        }))
    };
    lab.nodes.iter().map(start).collect()
}

/// A pseudo-terminal, and the path of the end that the node gets.
fn open_console() -> Result<(PtyMaster, PathBuf)> {
    let console = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
    grantpt(&console)?;
    unlockpt(&console)?;
    let terminal = ptsname_r(&console)?;
    Ok((console, terminal.into()))
}

struct Container {
    node: Node,
    /// Also the name of its control groups, so it is unique on the host.
    id: String,
    scratch: PathBuf,
    first_root: PathBuf,
    binds: Vec<(PathBuf, &'static str)>,
    /// Held open, since the console closes whenever nobody has this.
    terminal: File,
}

impl Container {
    fn create(
        root: &Path,
        lab: &Lab,
        node: &Node,
        terminal: &Path,
        internet: bool,
    ) -> Result<Self> {
        let node = node.clone();
        let id = format!("{}-{}", lab.folder.file_name().unwrap_or_default().display(), node.name);
        let mut binds = vec![
            (terminal.to_owned(), "/dev/console"),
            (node.folder.join("seed"), SEED_FOLDER),
            (node.folder.join("state"), STATE),
        ];
        fs_err::create_dir(node.folder.join("state"))?;
        if internet {
            let resolver = node.folder.join("resolved.conf");
            fs_err::write(&resolver, format!("[Resolve]\nDNS={DNS_SERVER}\n"))?;
            fs_err::set_permissions(
                &resolver,
                std::os::unix::fs::PermissionsExt::from_mode(0o644),
            )?;
            binds.push((resolver, "/run/systemd/resolved.conf.d/run.conf"));
        }
        let first_root = fs_err::canonicalize(root)?;
        let mut options = File::options();
        let terminal = options.write(true).custom_flags(OFlag::O_NOCTTY.bits()).open(terminal)?;
        Ok(Self { node, id, scratch: lab.folder.clone(), first_root, binds, terminal })
    }

    /// Boots the node whenever it is switched on or reboots. Gives how it ended, if by itself.
    fn run(&self, switch: &Switch, stop: &mut StopRequest) -> Result<Option<ExitStatus>> {
        let (running, mut boot) = (self.node.folder.join("running"), 0);
        while stop.or_until(|| Ok(!self.node.is_off()))? {
            boot += 1;
            fs_err::write(&running, "")?;
            let stop = &mut *stop;
            match apart(move || self.boot(switch, boot, stop))? {
                Some(status) if status.code() == Some(REBOOTED) => continue,
                Some(status) => return Ok(Some(status)),
                None => forget(&self.scratch, self.id.as_ref())?,
            }
            fs_err::remove_file(&running)?;
        }
        Ok(None)
    }

    /// Changes the calling thread's namespaces. runc becomes the init of a process namespace around
    /// the node's, so its death, which kimg's brings about, takes every process and mount along.
    fn boot(&self, switch: &Switch, boot: u32, stop: &StopRequest) -> Result<Option<ExitStatus>> {
        switch.plug_in(&self.node, boot)?;
        let spec =
            spec(&firmware::boot(&self.first_root, &self.node.folder)?, &self.id, &self.binds)?;
        fs_err::write(self.node.folder.join("config.json"), spec.to_string())?;
        unshare(CloneFlags::CLONE_NEWPID)?;
        let mut runc = background("unshare");
        runc.args(["--mount-proc", "runc", "--root"]).arg(runc_state(&self.scratch));
        runc.args(["run", "--bundle"]).arg(&self.node.folder).arg(&self.id);
        runc.stdout(self.terminal.try_clone()?).stderr(self.terminal.try_clone()?);
        let mut runc = runc.spawn()?;
        stop.or_until(|| Ok(self.node.is_off() || runc.try_wait()?.is_some()))?;
        let status = runc.try_wait()?;
        runc.kill()?;
        while runc.try_wait()?.is_none() {
            thaw(self.id.as_ref());
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(status)
    }
}

/// A node freezes a pod's control group while it sets it up. Under cgroup v1, a process that is
/// caught so cannot even be killed, and keeps the whole node from ending.
fn thaw(id: &OsStr) {
    let own = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let Some((_, own)) = own.lines().find_map(|line| line.split_once(":freezer:/")) else { return };
    let groups = WalkDir::new(Path::new("/sys/fs/cgroup/freezer").join(own).join(id));
    for state in groups.into_iter().flatten().filter(|entry| entry.file_name() == "freezer.state") {
        // The group may be gone by now.
        let _ = std::fs::write(state.path(), "THAWED");
    }
}

fn runc_state(scratch: &Path) -> PathBuf {
    scratch.join("runc")
}

/// Removes the control groups of a run's containers, which alone outlast their processes.
pub fn forget_all(scratch: &Path) -> Result<()> {
    let mut containers = std::fs::read_dir(runc_state(scratch)).into_iter().flatten();
    containers.try_for_each(|container| forget(scratch, &container?.file_name()))
}

fn forget(scratch: &Path, id: &OsStr) -> Result<()> {
    thaw(id);
    // The process ids that runc noted are of a namespace that is gone. In a new and empty one,
    // they cannot be mistaken for the host's.
    let mut runc = Command::new("unshare");
    runc.args(["--pid", "--fork", "--mount-proc", "runc", "--root"]).arg(runc_state(scratch));
    complete(runc.args(["delete", "--force"]).arg(id))
}

fn spec(Boot { root, arguments }: &Boot, id: &str, binds: &[(PathBuf, &str)]) -> Result<Value> {
    let file_systems = [
        ("proc", "/proc", "nosuid,nodev,noexec"),
        ("sysfs", "/sys", "nosuid,nodev,noexec,ro"),
        ("cgroup", "/sys/fs/cgroup", "nosuid,nodev,noexec"),
        ("tmpfs", "/dev", "nosuid,mode=755"),
        ("devpts", "/dev/pts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
        ("tmpfs", "/dev/shm", "nosuid,nodev,mode=1777"),
        ("tmpfs", "/run", "nosuid,nodev,mode=755"),
    ];
    let file_systems = file_systems.into_iter().map(|(kind, path, options)| {
        let options: Vec<_> = options.split(',').collect();
        json!({ "type": kind, "source": kind, "destination": path, "options": options })
    });
    let binds = binds.iter().map(|(source, path)| {
        json!({ "type": "bind", "source": source, "destination": path, "options": ["bind"] })
    });
    let own = caps::read(None, CapSet::Bounding)?;
    let held: Vec<_> =
        own.iter().filter(|c| !WITHHELD.contains(c)).map(|c| c.to_string()).collect();
    // systemd 257 refuses a host with cgroup v1 without the last. With v2 it does nothing.
    let init = [
        AGENT,
        "container",
        "systemd.mask=console-getty.service",
        "SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1",
    ];
    let namespaces = ["pid", "mount", "ipc", "uts", "cgroup"].map(|kind| json!({ "type": kind }));
    Ok(json!({
        "ociVersion": "1.0.2",
        "root": { "path": root, "readonly": true },
        "mounts": file_systems.chain(binds).collect::<Vec<_>>(),
        "process": {
            "args": Vec::from_iter(init.into_iter().chain(arguments.iter().map(String::as_str))),
            "env": ["container=kimg", "TERM=dumb"],
            "cwd": "/",
            "user": { "uid": 0, "gid": 0 },
            "capabilities": { "bounding": held, "effective": held, "permitted": held },
        },
        "linux": {
            // Being relative, this nests the node under the caller's own control groups.
            "cgroupsPath": id,
            "namespaces": namespaces,
            "readonlyPaths": ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus"],
            "resources": { "devices": [{ "allow": true, "access": "rwm" }] },
        },
    }))
}
