//! Container images, written as an OCI layout without kimg's help.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::sha256;

const OCI: &str = "application/vnd.oci.image";

#[derive(Clone, Copy, Debug)]
pub enum Packing {
    Plain,
    Gzip,
    Zstd,
}

/// A descriptor, and for a layer the digest of its plain tar.
#[derive(Clone)]
pub struct Blob(Value, Option<String>);

impl Blob {
    pub fn digest(&self) -> &str {
        self.0["digest"].as_str().unwrap()
    }

    pub fn hex(&self) -> &str {
        &self.digest()["sha256:".len()..]
    }
}

pub struct Layout(TempDir);

impl Default for Layout {
    fn default() -> Self {
        let folder = TempDir::new().unwrap();
        fs::create_dir_all(folder.path().join("blobs/sha256")).unwrap();
        fs::write(folder.path().join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        Self(folder)
    }
}

impl Layout {
    pub fn layer(&self, tar: &[u8], packing: Packing) -> Blob {
        let Blob(descriptor, _) = match packing {
            Packing::Plain => self.add("layer.v1.tar", tar),
            Packing::Zstd => self.add("layer.v1.tar+zstd", &zstd::encode_all(tar, 1).unwrap()),
            Packing::Gzip => {
                let mut gzip =
                    flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
                gzip.write_all(tar).unwrap();
                self.add("layer.v1.tar+gzip", &gzip.finish().unwrap())
            }
        };
        Blob(descriptor, Some(format!("sha256:{}", sha256(tar))))
    }

    /// A layer that holds one file.
    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>, packing: Packing) -> Blob {
        let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_size(contents.as_ref().len() as u64);
        header.set_mode(0o755);
        tar.append_data(&mut header, name, contents.as_ref()).unwrap();
        self.layer(&tar.into_inner().unwrap(), packing)
    }

    pub fn image(&self, layers: &[&Blob]) -> Blob {
        self.image_with(layers, "amd64", json!({}))
    }

    /// `process` has such keys as `Entrypoint`.
    pub fn image_with(&self, layers: &[&Blob], arch: &str, process: Value) -> Blob {
        let (layers, plain): (Vec<_>, Vec<_>) = layers.iter().map(|it| (&it.0, &it.1)).unzip();
        let rootfs = json!({ "type": "layers", "diff_ids": plain });
        let config =
            json!({ "os": "linux", "architecture": arch, "config": process, "rootfs": rootfs });
        let config = self.add("config.v1+json", config.to_string().as_bytes());
        self.document("manifest", json!({ "config": config.0, "layers": layers }))
    }

    /// Each image comes with a platform like `linux/amd64/v3`.
    pub fn index(&self, images: &[(&str, &Blob)]) -> Blob {
        let entry = |(platform, Blob(descriptor, _)): &(&str, &Blob)| {
            let mut entry = descriptor.clone();
            let fields = ["os", "architecture", "variant"].into_iter().zip(platform.split('/'));
            entry["platform"] = fields.collect();
            entry
        };
        self.document("index", json!({ "manifests": Vec::from_iter(images.iter().map(entry)) }))
    }

    /// The layout's folder, with `top` as its only image, tagged `it`.
    pub fn offering(&self, top: &Blob) -> &Path {
        let mut entry = top.0.clone();
        entry["annotations"] = json!({ "org.opencontainers.image.ref.name": "it" });
        let index = json!({ "schemaVersion": 2, "manifests": [entry] });
        fs::write(self.0.path().join("index.json"), index.to_string()).unwrap();
        self.0.path()
    }

    fn document(&self, kind: &str, mut fields: Value) -> Blob {
        let kind = format!("{kind}.v1+json");
        (fields["schemaVersion"], fields["mediaType"]) = (json!(2), json!(format!("{OCI}.{kind}")));
        self.add(&kind, fields.to_string().as_bytes())
    }

    fn add(&self, kind: &str, bytes: &[u8]) -> Blob {
        let (media_type, digest) = (format!("{OCI}.{kind}"), format!("sha256:{}", sha256(bytes)));
        let blob =
            Blob(json!({ "mediaType": media_type, "digest": digest, "size": bytes.len() }), None);
        fs::write(self.path_of(&blob), bytes).unwrap();
        blob
    }

    fn path_of(&self, blob: &Blob) -> PathBuf {
        self.0.path().join("blobs/sha256").join(blob.hex())
    }
}
