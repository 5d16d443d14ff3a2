//! Tells whether a file has changed, without reading it.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// A file's identity and its ctime, which every write moves and which no program can set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    device: u64,
    inode: u64,
    pub size: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.size(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    /// Waits out the tick of the file system's clock in which the file last changed. Until then,
    /// another write could leave the stamp as it is.
    pub fn settle(&self) {
        let (seconds, nanos) = self.changed;
        let tick = if nanos == 0 { Duration::from_secs(2) } else { Duration::from_millis(20) };
        let changed = SystemTime::UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanos as u32);
        match changed.elapsed() {
            Ok(age) => std::thread::sleep(tick.saturating_sub(age)),
            Err(ahead) if ahead.duration() < tick => std::thread::sleep(tick + ahead.duration()),
            Err(_far_ahead) => {}
        }
    }
}
