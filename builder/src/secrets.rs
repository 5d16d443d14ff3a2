//! Recognises files that hold a cluster's keys, so that none gets into an image.

use kimg_firstboot::config::user_data::is_cloud_config;

/// Stands at the top of every secrets file.
pub const MARKER: &str = "kimg-cluster-secrets";

/// Whether `file` is a secrets file, or user-data with keys in it.
pub fn are_in(file: &[u8]) -> bool {
    let has = |bytes: &[u8], text: &str| bytes.windows(text.len()).any(|w| w == text.as_bytes());
    has(&file[..file.len().min(200)], MARKER)
        || is_cloud_config(file) && has(file, "kimg:") && has(file, "PRIVATE KEY")
}
