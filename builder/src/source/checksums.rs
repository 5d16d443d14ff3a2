//! Reads the checksum lists that projects publish beside their releases.

use crate::digest::Digest;

/// The hash that `list` gives for the file `name`.
pub fn find(list: &str, name: &str) -> Option<Digest> {
    let is_name = |path: &str| path.trim_start_matches('*').rsplit('/').next() == Some(name);
    let list = list.trim_start_matches('\u{feff}');
    list.parse().ok().or_else(|| {
        list.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [hash, path] if is_name(path) => hash.parse().ok(),
            ["SHA256", path, "=", hash] if is_name(path.trim_matches(['(', ')'])) => {
                hash.parse().ok()
            }
            _ => None,
        })
    })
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
}
