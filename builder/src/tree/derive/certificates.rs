//! Bundles the trusted certificate authorities: Debian's, and the recipe's own.

use anyhow::Result;

use crate::tree::{Inode, Tree};

const DEBIANS: &str = "/usr/share/ca-certificates";
const LOCAL: &str = "/usr/local/share/ca-certificates";
const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
const SELECTION: &str = "/etc/ca-certificates.conf";

pub fn bundle(tree: &mut Tree) -> Result<()> {
    let under = |tree: &Tree, folder| -> Vec<String> {
        let paths = tree.descendants(folder).map(|(path, _)| path.to_string());
        paths.filter(|path| path.ends_with(".crt")).collect()
    };
    let offered = under(tree, DEBIANS);
    if !offered.is_empty() {
        let all: String =
            offered.iter().map(|path| format!("{}\n", &path[DEBIANS.len() + 1..])).collect();
        tree.put_default(SELECTION, Inode::file(all)?, "CA bundle")?;
    }
    let selection = tree.text(SELECTION)?.unwrap_or_default();
    let selected = selection.lines().map(|name| format!("{DEBIANS}/{}", name.trim()));

    // A base image may have its authorities in the bundle alone.
    let mut bundle = tree.text(BUNDLE)?.filter(|_| offered.is_empty()).unwrap_or_default();
    let inherited = bundle.clone();
    bundle.extend((!bundle.is_empty() && !bundle.ends_with('\n')).then_some('\n'));
    for path in selected.chain(under(tree, LOCAL)) {
        let Some(certificate) = tree.text(&path)? else { continue };
        if !inherited.contains(certificate.trim()) {
            bundle.extend([certificate.trim_end(), "\n"]);
        }
        let name = path.rsplit('/').next().unwrap_or_default().trim_end_matches(".crt");
        let link = format!(
            "/etc/ssl/certs/{}.pem",
            name.replace([' ', ','], "_").replace(['(', ')'], "=")
        );
        tree.put_derived(&link, Inode::symlink(path), "CA bundle")?;
    }
    if bundle.trim_end() != inherited.trim_end() {
        tree.put_derived(BUNDLE, Inode::file(bundle)?, "CA bundle")?;
    }
    Ok(())
}
