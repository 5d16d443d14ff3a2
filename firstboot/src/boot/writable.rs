//! Lays the node's state over the parts of the read-only root that take writes.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;
use kimg_firstboot::layout::{OVERLAID, STATE};
use nix::mount::MsFlags;

use super::{mount, remount};
use crate::step::Step;
use crate::system;

/// The package list describes the image, so it must never be a copy from an older one.
const PACKAGE_LIST: &str = "/var/lib/dpkg";

pub fn mount_all(step: &Step) -> Result<()> {
    // The state and the seed are mounted under this folder.
    fs_err::set_permissions("/run/kimg", Permissions::from_mode(0o700))?;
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
