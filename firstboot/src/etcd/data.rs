//! A member's data on this node's disk.

use std::path::{Path, PathBuf};

use anyhow::Result;
use kimg_firstboot::config::Store;

use crate::{services, system};

pub struct Data(pub Store);

impl Data {
    pub fn folder(&self) -> String {
        format!("/var/lib/{}", self.0.component())
    }

    fn path(&self, name: &str) -> PathBuf {
        Path::new(&self.folder()).join(name)
    }

    pub fn is_present(&self) -> Result<bool> {
        holds_files(&self.path("member"))
    }

    /// Without its log, etcd takes a member for new.
    pub fn has_log(&self) -> Result<bool> {
        holds_files(&self.path("member/wal"))
    }

    /// Makes room for a new member. The last one's data is kept, in place of the one's before.
    pub fn set_aside(&self) -> Result<()> {
        if self.path("member").try_exists()? {
            services::stop(self.0.component())?;
        }
        self.move_to("member.former")
    }

    /// For a member that is stopped.
    pub fn move_to(&self, name: &str) -> Result<()> {
        if self.path("member").try_exists()? {
            system::remove_folder(self.path(name))?;
            fs_err::rename(self.path("member"), self.path(name))?;
            system::sync_folder(self.folder())?;
        }
        Ok(())
    }

    /// Takes the member in the data folder `other`, unless that has been done.
    pub fn replace(&self, other: &str, aside: &str) -> Result<()> {
        let member = Path::new(other).join("member");
        if member.try_exists()? {
            self.move_to(aside)?;
            fs_err::rename(member, self.path("member"))?;
            system::sync_folder(self.folder())?;
        }
        system::remove_folder(other)
    }
}

fn holds_files(folder: &Path) -> Result<bool> {
    Ok(folder.try_exists()? && fs_err::read_dir(folder)?.next().is_some())
}
