//! Tests of `kimg` as a builder of images.

mod archives;
mod base;
mod bundles;
mod cache;
mod debian;
mod disks;
mod downloads;
mod dpkg_parity;
mod erofs;
mod faults;
mod images;
mod judges;
mod limits;
mod lints;
mod push;
mod recipes;
mod registries;
mod registry_faults;
mod reproducible;
mod secrets;
mod steps;
mod versions;

use std::path::{Path, PathBuf};
use std::process::Command;

use kimg_tests::{noise, sha256, succeed};

struct Mount(PathBuf);

impl Mount {
    fn new(arguments: &[&str], source: &Path, at: PathBuf) -> Self {
        std::fs::create_dir_all(&at).unwrap();
        succeed(Command::new("mount").args(arguments).arg(source).arg(&at));
        Self(at)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        succeed(Command::new("umount").arg(&self.0));
    }
}
