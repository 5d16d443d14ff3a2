//! Unpacks a tree into a folder, for programs that are to run in it.

use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, SFlag, UtimensatFlags, makedev, mknod, utimensat};
use nix::sys::time::TimeSpec;
use rayon::prelude::*;

use super::{EPOCH, Inode, Kind, Tree};

#[derive(Clone, Copy, PartialEq)]
pub enum Fidelity {
    /// Needs root.
    Full,
    /// Without owners, extended attributes and devices.
    Unprivileged,
}

impl Tree {
    /// `folder` must exist and be empty.
    pub fn export(&self, folder: &Path, fidelity: Fidelity) -> Result<()> {
        let (mut inodes, mut hard_links) = (Vec::<(PathBuf, &Inode)>::new(), Vec::new());
        for (path, node, first) in self.with_hard_links() {
            let is_device = matches!(node.inode.kind, Kind::CharDevice(..) | Kind::BlockDevice(..));
            if is_device && fidelity == Fidelity::Unprivileged {
                continue;
            }
            let path = folder.join(path.relative());
            match first {
                Some(first) => hard_links.push((folder.join(first.relative()), path)),
                None => inodes.push((path, &node.inode)),
            }
        }
        let folders = inodes.iter().filter(|(_, inode)| matches!(inode.kind, Kind::Folder));
        folders.skip(1).try_for_each(|(path, _)| fs_err::create_dir(path))?;
        inodes.par_iter().try_for_each(|(path, inode)| create(path, inode))?;
        for (first, path) in hard_links {
            fs_err::hard_link(first, path)?;
        }
        // Folders last, since their modes may forbid what comes before.
        inodes.iter().rev().try_for_each(|(path, inode)| {
            set_metadata(path, inode, fidelity).with_context(|| path.display().to_string())
        })
    }
}

fn create(path: &Path, inode: &Inode) -> Result<()> {
    let special = |kind, major: u32, minor: u32| {
        Ok(mknod(path, kind, Mode::empty(), makedev(major.into(), minor.into()))?)
    };
    match inode.kind {
        Kind::Folder => Ok(()),
        Kind::File(ref content) => Ok(content.write_to(&mut fs_err::File::create_new(path)?)?),
        Kind::Symlink(ref target) => Ok(fs_err::os::unix::fs::symlink(target, path)?),
        Kind::CharDevice(major, minor) => special(SFlag::S_IFCHR, major, minor),
        Kind::BlockDevice(major, minor) => special(SFlag::S_IFBLK, major, minor),
        Kind::Fifo => special(SFlag::S_IFIFO, 0, 0),
    }
}

fn set_metadata(path: &Path, inode: &Inode, fidelity: Fidelity) -> Result<()> {
    if fidelity == Fidelity::Full {
        lchown(path, Some(inode.uid), Some(inode.gid))?;
        inode.xattrs.iter().try_for_each(|(name, value)| xattr::set(path, name, value))?;
    }
    if !matches!(inode.kind, Kind::Symlink(_)) {
        std::fs::set_permissions(path, Permissions::from_mode(inode.mode.into()))?;
    }
    let time = TimeSpec::new(EPOCH as i64, 0);
    Ok(utimensat(nix::fcntl::AT_FDCWD, path, &time, &time, UtimensatFlags::NoFollowSymlink)?)
}
