//! Reads the checksum lists that projects publish beside their releases.

use std::collections::BTreeSet;

use crate::digest::Digest;
use crate::path::names;

/// The hash that `list` gives for the file at `path`. Where it has several files of that name, the
/// folders decide, and None means that they do not.
pub fn find(list: &str, path: &str) -> Option<Digest> {
    let list = list.trim_start_matches('\u{feff}');
    let entries = list.lines().filter_map(|line| {
        let (listed, hash) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [hash, listed] => (listed.trim_start_matches('*'), hash),
            ["SHA256", listed, "=", hash] => (listed.trim_matches(['(', ')']), hash),
            _ => return None,
        };
        let shared = names(listed).rev().zip(names(path).rev()).take_while(|(a, b)| a == b).count();
        (shared > 0).then_some((shared, hash.parse().ok()?))
    });
    let mut entries: BTreeSet<(usize, Digest)> = entries.collect();
    let best = entries.pop_last().filter(|best| entries.last().is_none_or(|next| next.0 < best.0));
    list.parse().ok().or(best.map(|(_, hash)| hash))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_published_form_is_read() {
        let (hash, other) = (Digest::of("wanted"), Digest::of("other"));
        for list in [
            format!("{hash}\n"),
            format!("{other}  tool.sig\r\n{hash} *./dist/tool\r\n"),
            format!("SHA256 (tool) = {hash}\n"),
            format!("-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n{hash}  tool\n"),
        ] {
            assert_eq!(find(&list, "tool"), Some(hash), "{list}");
        }
        assert_eq!(find(&format!("{other}  another-tool\n"), "tool"), None);
    }

    #[test]
    fn namesakes_are_told_apart_by_their_folders_or_not_at_all() {
        let list =
            format!("{}  amd64/tool\n{}  arm64/tool\n", Digest::of("amd"), Digest::of("arm"));
        assert_eq!(find(&list, "/v1/arm64/tool"), Some(Digest::of("arm")));
        assert_eq!(find(&list, "/v1/tool"), None);
    }

    #[test]
    fn fuzzing_finds_only_hashes_that_are_listed() {
        let list = format!("{0} *./a/tool\r\nSHA256 (b/tool) = {0}\n", Digest::of(""));
        kimg_fuzz::text(&[list], |list| {
            let found = find(list, "/a/tool");
            assert!(found.is_none_or(|hash| list.to_lowercase().contains(&hash.to_string())));
            found.is_some()
        });
    }
}
