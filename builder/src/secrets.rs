//! Recognises files that hold a cluster's keys, so that none gets into an image.

use bstr::ByteSlice;
use kimg_firstboot::config::SECRETS_MARKER;
use kimg_firstboot::config::user_data::{cloud_configs_in, is_user_data};
use kimg_firstboot::config::yaml::from_base64;
use serde_json::{Map, Value};

/// Stands at the top of every operator's credential.
pub const CREDENTIAL_MARKER: &str = "kimg-operator-credential";

/// Whether `file` is a secrets file, user-data with keys in it, or a kubeconfig with one.
pub fn are_in(file: &[u8]) -> bool {
    show_in(file) || is_user_data(file) && cloud_configs_in(file).iter().any(|it| show_in(it))
}

/// Whether a Secret or a ConfigMap carries such a file.
pub fn are_in_object(object: &Value) -> bool {
    let tables =
        ["data", "stringData", "binaryData"].into_iter().flat_map(|key| object[key].as_object());
    let mut texts = tables.flat_map(Map::values).filter_map(Value::as_str);
    texts.any(|text| are_in(&from_base64(text.as_bytes()).unwrap_or(text.into())))
}

fn show_in(file: &[u8]) -> bool {
    /// How a PEM block starts, in base64.
    const ENCODED_PEM: &str = "LS0tLS1CRUdJT";
    let (top, has) = (&file[..file.len().min(200)], |text: &str| file.contains_str(text));
    [SECRETS_MARKER, CREDENTIAL_MARKER].iter().any(|it| top.contains_str(it))
        || has("kimg:")
            && (has("PRIVATE KEY-----") || has("join_token: ") && has("CERTIFICATE-----"))
        || has("client-key-data") && has(ENCODED_PEM)
}
