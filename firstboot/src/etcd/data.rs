//! A member's data on this node's disk.

use std::path::{Path, PathBuf};

use anyhow::Result;
use kimg_firstboot::standing::Store;

use crate::services;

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
        let (member, former) = (self.path("member"), self.path("member.former"));
        if member.try_exists()? {
            services::stop(self.0.component())?;
            if former.try_exists()? {
                fs_err::remove_dir_all(&former)?;
            }
            fs_err::rename(member, former)?;
            fs_err::File::open(self.folder())?.sync_all()?;
        }
        Ok(())
    }
}

fn holds_files(folder: &Path) -> Result<bool> {
    Ok(folder.try_exists()? && fs_err::read_dir(folder)?.next().is_some())
}
