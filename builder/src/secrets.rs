//! Recognises files that hold a cluster's keys, so that none gets into an image.

use kimg_firstboot::config::SECRETS_MARKER;
use kimg_firstboot::config::user_data::{cloud_configs_in, is_user_data};

/// Stands at the top of every operator's credential.
pub const CREDENTIAL_MARKER: &str = "kimg-operator-credential";

/// Whether `file` is a secrets file, user-data with keys in it, or a kubeconfig with one.
pub fn are_in(file: &[u8]) -> bool {
    show_in(file) || is_user_data(file) && cloud_configs_in(file).iter().any(|it| show_in(it))
}

fn show_in(file: &[u8]) -> bool {
    /// How a PEM block starts, in base64.
    const ENCODED_PEM: &str = "LS0tLS1CRUdJT";
    let text = String::from_utf8_lossy(file);
    [SECRETS_MARKER, CREDENTIAL_MARKER]
        .iter()
        .any(|it| text[..text.floor_char_boundary(200)].contains(it))
        || text.contains("kimg:") && text.contains("PRIVATE KEY-----")
        || text.contains("kimg:")
            && text.contains("join_token: ")
            && text.contains("CERTIFICATE-----")
        || text.contains("client-key-data") && text.contains(ENCODED_PEM)
}
