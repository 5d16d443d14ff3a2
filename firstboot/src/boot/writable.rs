//! Lays the node's state over the parts of the read-only root that take writes.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;
use kimg_firstboot::layout::{OVERLAID, STATE};
use nix::mount::MsFlags;

use super::{accounts, mount, remount};
use crate::step::Step;
use crate::system::{self, PRIVATE};

/// The package list describes the image, so it must never be a copy from an older one.
const PACKAGE_LIST: &str = "/var/lib/dpkg";

const OVERRIDDEN: &str = "/run/kimg/overridden";

/// Written for each node, or again at each boot.
const EXPECTED_CHANGES: [&str; 5] = [
    "/etc/machine-id",
    "/etc/hostname",
    "/etc/subuid",
    "/etc/subgid",
    "/etc/ssl/certs/ca-certificates.crt",
];

/// The image's files that the node's own hid when it booted.
pub fn overridden_files() -> Vec<String> {
    std::fs::read_to_string(OVERRIDDEN).unwrap_or_default().lines().map(String::from).collect()
}

/// For a folder that is not overlaid yet.
fn find_overridden(path: &Path, found: &mut String) {
    let changes = std::fs::read_dir(format!("{STATE}/changes{}", path.display()));
    for change in changes.into_iter().flatten().flatten() {
        let path = path.join(change.file_name());
        let Ok(original) = path.symlink_metadata() else { continue };
        if original.is_dir() && change.file_type().is_ok_and(|it| it.is_dir()) {
            find_overridden(&path, found);
        } else if !accounts::FILES.iter().chain(&EXPECTED_CHANGES).any(|it| path == Path::new(it)) {
            found.extend([&path.to_string_lossy(), "\n"]);
        }
    }
}

pub fn mount_all(step: &Step) -> Result<()> {
    // The state and the seed are mounted under this folder.
    fs_err::set_permissions("/run/kimg", Permissions::from_mode(0o700))?;
    if let Err(error) = accounts::follow_image() {
        step.note(&format!("the accounts may lack some of the image's: {error:#}"));
    }
    let mut overridden = String::new();
    OVERLAID.iter().for_each(|folder| find_overridden(Path::new(folder), &mut overridden));
    system::write(OVERRIDDEN, overridden, PRIVATE)?;
    OVERLAID.into_iter().filter(|folder| Path::new(folder).is_dir()).try_for_each(overlay)?;

    // /var is a plain folder, since containerd cannot stack its overlays on another.
    let var = format!("{STATE}/var");
    if let Err(error) = system::run("/usr/bin/cp", &["--archive", "--update=none", "/var", STATE]) {
        // A full disk, say. It can only be seen to if the node boots.
        step.note(&format!("/var may lack some of the image's files: {error:#}"));
    }
    if Path::new(PACKAGE_LIST).is_dir() {
        remount(PACKAGE_LIST, &format!("{STATE}{PACKAGE_LIST}"), MsFlags::MS_BIND)?;
    }
    remount(&var, "/var", MsFlags::MS_BIND | MsFlags::MS_REC)?;
    // Pods' volumes need this, and in a container systemd does not see to it.
    remount("", "/", MsFlags::MS_SHARED | MsFlags::MS_REC)
}

fn overlay(folder: &str) -> Result<()> {
    let (upper, work) = (format!("{STATE}/changes{folder}"), format!("{STATE}/work{folder}"));
    fs_err::create_dir_all(&upper)?;
    fs_err::create_dir_all(&work)?;
    fs_err::set_permissions(&upper, fs_err::metadata(folder)?.permissions())?;
    // These features tie the changes to one lower file system, which an upgrade replaces.
    let features = "index=off,metacopy=off,xino=off,redirect_dir=off";
    let options = format!("lowerdir={folder},upperdir={upper},workdir={work},{features}");
    mount("overlay", "overlay", folder, MsFlags::empty(), &options)
}
