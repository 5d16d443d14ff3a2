//! The documents of an OCI image. They are written as JSON values, whose keys are sorted.

mod read;

pub use read::{Descriptor, Document, Image, Kind, MAX_DOCUMENT, check_platform, parse};
use serde_json::{Value, json};

use crate::digest::Digest;
use crate::recipe::{Arch, Process};

pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
pub const REF_NAME: &str = "org.opencontainers.image.ref.name";
pub const BLOBS: &str = "blobs/sha256/";
/// The config of an artifact.
pub const EMPTY: &str = "{}";
pub const LAYOUT: &str = r#"{"imageLayoutVersion":"1.0.0"}"#;

pub fn blob_path(digest: &Digest) -> String {
    format!("{BLOBS}{digest}")
}

pub fn descriptor(media_type: &str, digest: &Digest, size: u64) -> Value {
    json!({ "mediaType": media_type, "digest": digest.prefixed(), "size": size })
}

/// `layers` are the digests of the uncompressed tars.
pub fn config(arch: Arch, process: &Process, created: &str, layers: &[Digest]) -> String {
    let mut env = process.env.clone();
    env.insert("PATH".to_owned(), process.search_path().to_owned());
    let env: Vec<_> = env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let layers: Vec<_> = layers.iter().map(Digest::prefixed).collect();
    let config = json!({
        "architecture": arch.names().debian,
        "os": "linux",
        "created": created,
        "config": {
            "Entrypoint": process.entrypoint, "Cmd": process.cmd, "Env": env,
            "User": process.user, "WorkingDir": process.workdir,
        },
        "rootfs": { "type": "layers", "diff_ids": layers },
    });
    config.to_string()
}

pub fn manifest(config: Value, layers: Vec<Value>) -> String {
    json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers })
        .to_string()
}

/// A manifest of blobs that make no image, each given with its size.
pub fn artifact(artifact_type: &str, blobs: impl Iterator<Item = (Digest, u64)>) -> String {
    let empty_type = "application/vnd.oci.empty.v1+json";
    let blobs = blobs.map(|(digest, size)| descriptor("application/octet-stream", &digest, size));
    let manifest = json!({
        "schemaVersion": 2, "mediaType": MANIFEST, "artifactType": artifact_type,
        "config": descriptor(empty_type, &Digest::of(EMPTY), EMPTY.len() as u64),
        "layers": Vec::from_iter(blobs),
    });
    manifest.to_string()
}

pub fn index(manifests: Vec<Value>) -> String {
    json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": manifests }).to_string()
}
