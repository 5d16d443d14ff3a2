//! The ESP, mounted only while it is needed, since FAT bears a power cut badly.

use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use anyhow::Result;
use kimg_firstboot::image::entry::Entry;
use kimg_firstboot::image::{ImageId, UKIS};

use super::ESP;
use crate::system::{self, PUBLIC};

const MOUNT_POINT: &str = "/run/kimg/esp";

static IN_USE: Mutex<()> = Mutex::new(());

pub struct Esp {
    _turn: MutexGuard<'static, ()>,
}

impl Esp {
    pub fn open() -> Result<Self> {
        let esp = Self { _turn: IN_USE.lock().unwrap() };
        if esp.folder() == Path::new(MOUNT_POINT) {
            let _in_case_an_earlier_agent_was_killed_here = nix::mount::umount(MOUNT_POINT);
            system::run("mount", &["-t", "vfat", "-o", "X-mount.mkdir", ESP, MOUNT_POINT])?;
        }
        Ok(esp)
    }

    /// A container's is a folder already.
    pub fn folder(&self) -> &'static Path {
        Path::new(if Path::new(ESP).is_dir() { ESP } else { MOUNT_POINT })
    }

    pub fn entries(&self) -> Result<Vec<Entry>> {
        Entry::all(self.folder())
    }

    pub fn drop_entries(&self, is_unwanted: impl Fn(&Entry) -> bool) -> Result<()> {
        let mut unwanted = self.entries()?.into_iter().filter(is_unwanted);
        unwanted.try_for_each(|entry| system::remove(self.folder().join(entry.path())))
    }

    pub fn drop_all_but(&self, image: ImageId) -> Result<()> {
        self.drop_entries(|entry| entry.image != image)?;
        for file in std::fs::read_dir(self.folder().join(UKIS)).into_iter().flatten() {
            let path = file?.path();
            if !path.ends_with(image.uki_path()) {
                fs_err::remove_file(path)?;
            }
        }
        Ok(())
    }

    pub fn write(&self, path: &str, content: &[u8]) -> Result<()> {
        system::write_durably(self.folder().join(path), content, PUBLIC)
    }

    /// Puts all changes on the disk.
    pub fn close(self) -> Result<()> {
        Ok(nix::unistd::syncfs(std::fs::File::open(self.folder())?)?)
    }
}

impl Drop for Esp {
    fn drop(&mut self) {
        let _a_container_has_mounted_nothing = nix::mount::umount(MOUNT_POINT);
    }
}
