//! Paths inside an image, which are never paths of the machine that builds it.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The folders of the root that are links into `/usr` on Debian.
pub const MERGED: [&str; 4] = ["bin", "lib", "lib64", "sbin"];

const MAX_NAME: usize = 255;
const MAX_PATH: usize = 4095;
const MAX_DEPTH: usize = 128;

/// An absolute path with no empty, `.` or `..` part. A folder sorts before what it holds.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(try_from = "String")]
pub struct ImagePath(String);

impl ImagePath {
    pub fn root() -> Self {
        Self("/".to_owned())
    }

    /// Reads `text` as starting at the root, with or without a leading slash.
    pub fn new(text: &str) -> Result<Self> {
        Self::root().join(text)
    }

    pub fn join(&self, text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_PATH, "`{text:.60}…` is a path of over {MAX_PATH} bytes");
        let mut path = self.0.clone();
        for name in names(text) {
            ensure!(name != "..", "`{text}` leaves its folder through `..`");
            ensure!(!name.contains('\0'), "{text:?} holds a NUL");
            ensure!(name.len() <= MAX_NAME, "`{text}` has a name of over {MAX_NAME} bytes");
            if path.len() > 1 {
                path.push('/');
            }
            path.push_str(name);
        }
        ensure!(path.len() <= MAX_PATH, "`{text}` makes a path of over {MAX_PATH} bytes");
        let is_shallow = path.len() <= 2 * MAX_DEPTH || path.matches('/').count() <= MAX_DEPTH;
        ensure!(is_shallow, "`{path:.60}…` is over {MAX_DEPTH} folders deep");
        Ok(Self(path))
    }

    pub fn parent(&self) -> Option<Self> {
        self.ancestors().next().map(|parent| Self(parent.to_owned()))
    }

    /// The folders above this path, nearest first.
    pub fn ancestors(&self) -> impl Iterator<Item = &str> {
        let slashes = self.0.rmatch_indices('/').filter(|_| !self.is_root());
        slashes.map(|(at, _)| &self.0[..at.max(1)])
    }

    pub fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    pub fn is_root(&self) -> bool {
        self.0.len() == 1
    }

    pub fn relative(&self) -> &str {
        &self.0[1..]
    }

    pub fn is_within(&self, folder: &str) -> bool {
        self.0 == folder || self.ancestors().any(|ancestor| ancestor == folder)
    }

    /// This path without its first `count` names, if anything is left.
    pub fn strip(&self, count: usize) -> Option<&str> {
        self.relative().splitn(count + 1, '/').nth(count).filter(|rest| !rest.is_empty())
    }
}

/// The parts of `path` that say something.
pub fn names(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    path.split('/').filter(|name| !matches!(*name, "" | "."))
}

impl TryFrom<String> for ImagePath {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        ensure!(text.starts_with('/'), "`{text}` is a path in the image, so it must start with /");
        Self::new(&text)
    }
}

impl Deref for ImagePath {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for ImagePath {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for ImagePath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_path_are_equal() {
        for spelling in ["usr/bin", "./usr//bin/", "/usr/./bin"] {
            assert_eq!(&*ImagePath::new(spelling).unwrap(), "/usr/bin");
        }
        assert!(ImagePath::new("usr/../../etc").is_err());
    }

    #[test]
    fn parts() {
        let path = ImagePath::new("/a/b/c").unwrap();
        assert_eq!(path.ancestors().collect::<Vec<_>>(), ["/a/b", "/a", "/"]);
        assert_eq!([0, 2, 3].map(|count| path.strip(count)), [Some("a/b/c"), Some("c"), None]);
        assert_eq!(ImagePath::root().parent(), None);
    }
}
