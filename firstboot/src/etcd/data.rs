//! etcd's data on this node's disk.

use std::path::Path;

use anyhow::Result;
use kimg_firstboot::config::Component;

use crate::services;

pub const FOLDER: &str = "/var/lib/etcd";
const MEMBER: &str = "/var/lib/etcd/member";
const FORMER_MEMBER: &str = "/var/lib/etcd/member.former";

pub fn is_present() -> Result<bool> {
    holds_files(MEMBER)
}

/// Without its log, etcd takes a member for new.
pub fn has_log() -> Result<bool> {
    holds_files("/var/lib/etcd/member/wal")
}

fn holds_files(folder: &str) -> Result<bool> {
    Ok(Path::new(folder).try_exists()? && fs_err::read_dir(folder)?.next().is_some())
}

/// Makes room for a new member. The last one's data is kept, in place of the one's before.
pub fn set_aside() -> Result<()> {
    if Path::new(MEMBER).try_exists()? {
        services::stop(Component::Etcd)?;
        if Path::new(FORMER_MEMBER).try_exists()? {
            fs_err::remove_dir_all(FORMER_MEMBER)?;
        }
        fs_err::rename(MEMBER, FORMER_MEMBER)?;
        fs_err::File::open(FOLDER)?.sync_all()?;
    }
    Ok(())
}
