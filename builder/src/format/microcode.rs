//! Processor microcode, which the kernel takes from an uncompressed archive at the initrd's start.

use anyhow::Result;

use crate::tree::Tree;

const VENDORS: [(&str, &str); 2] = [("amd-ucode", "AuthenticAMD"), ("intel-ucode", "GenuineIntel")];

pub fn folders() -> [String; 2] {
    VENDORS.map(|(folder, _)| format!("/usr/lib/firmware/{folder}"))
}

/// The archive's files. Each has all of one vendor's updates, among which the kernel chooses.
pub fn files(tree: &Tree) -> Result<Vec<(String, Vec<u8>)>> {
    let mut files = Vec::new();
    for (folder, (_, vendor)) in folders().into_iter().zip(VENDORS) {
        let mut updates = Vec::new();
        for (path, node) in tree.children(&folder) {
            let is_update = !path.ends_with(".asc") && !path.name().starts_with("README");
            if let Some(content) = node.content().filter(|_| is_update) {
                updates.extend(content.bytes()?);
            }
        }
        if !updates.is_empty() {
            files.push((format!("kernel/x86/microcode/{vendor}.bin"), updates));
        }
    }
    Ok(files)
}
