//! Adding one user copies a whole account file into the node's state, where it would hide every
//! later image's. So each boot merges the image's changes into that copy.

use std::path::Path;

use anyhow::Result;
use fs_err::os::unix::fs::chown;
use kimg_firstboot::layout::STATE;
use std::os::unix::fs::MetadataExt;

use crate::system::{self, PRIVATE};

pub const FILES: [&str; 4] = ["/etc/passwd", "/etc/group", "/etc/shadow", "/etc/gshadow"];

/// For a root whose `/etc` is not overlaid yet.
pub fn follow_image() -> Result<()> {
    for path in FILES.into_iter().filter(|path| Path::new(path).exists()) {
        let (local, base) = (format!("{STATE}/changes{path}"), format!("{STATE}/last-image{path}"));
        let (image, last) = (fs_err::read_to_string(path)?, std::fs::read_to_string(&base).ok());
        if last.as_ref() == Some(&image) {
            continue;
        }
        if Path::new(&local).is_file() {
            let text = merge(&last.unwrap_or_default(), &fs_err::read_to_string(&local)?, &image);
            let metadata = fs_err::metadata(path)?;
            system::write_durably(&local, text, metadata.mode())?;
            chown(&local, Some(metadata.uid()), Some(metadata.gid()))?;
        }
        system::write_durably(base, image, PRIVATE)?;
    }
    Ok(())
}

/// An account follows the image, unless its line was added, changed or removed on the node.
fn merge(last_image: &str, local: &str, image: &str) -> String {
    fn namesake<'a>(line: &str, file: &'a str) -> Option<&'a str> {
        file.lines().find(|other| other.split(':').next() == line.split(':').next())
    }
    let kept = local.lines().filter_map(|line| {
        if namesake(line, last_image) == Some(line) { namesake(line, image) } else { Some(line) }
    });
    let is_new = |line: &&str| namesake(line, last_image).or(namesake(line, local)).is_none();
    kept.chain(image.lines().filter(is_new)).flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_local_changes_outlast_an_image() {
        let last = "root:1\nmoved:1\ndropped:1\nedited:1\ndeleted:1\n";
        let local = "root:1\nmoved:1\ndropped:1\nedited:local\nada:1000\n";
        let image = "root:1\nmoved:2\nedited:2\ndeleted:2\nnew:2\n";
        assert_eq!(merge(last, local, image), "root:1\nmoved:2\nedited:local\nada:1000\nnew:2\n");
    }
}
