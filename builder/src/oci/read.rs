//! Finds one platform's image among documents that others wrote, in OCI's dialect or Docker's.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use oci_spec::image::{self, Os};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{INDEX, MANIFEST};
use crate::digest::Digest;
use crate::recipe::Arch;

pub const MAX_DOCUMENT: u64 = 4 << 20;

/// A registry keeps the two apart.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Also an index.
    Manifest,
    Blob,
}

/// One whose digest is a SHA-256.
#[derive(Deserialize)]
#[serde(try_from = "image::Descriptor")]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

impl TryFrom<image::Descriptor> for Descriptor {
    type Error = anyhow::Error;

    fn try_from(given: image::Descriptor) -> Result<Self> {
        Ok(Self {
            digest: given.as_digest_sha256().context("a digest is not a SHA-256")?.parse()?,
            size: given.size(),
            platform: given.platform().clone().map(Platform),
            annotations: given.annotations().clone().map(BTreeMap::from_iter),
        })
    }
}

/// An image's config has its fields too.
#[derive(Deserialize)]
struct Platform(image::Platform);

impl Platform {
    fn is_for(&self, arch: Arch) -> bool {
        *self.0.os() == Os::Linux && *self.0.architecture() == arch.names().debian.into()
    }

    /// Whether it runs on every processor of its architecture.
    fn is_baseline(&self) -> bool {
        matches!(self.0.variant().as_deref(), None | Some("" | "v1" | "v8"))
    }

    fn is_of_attestation(&self) -> bool {
        *self.0.os() == "unknown".into()
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.0.os(), self.0.architecture())?;
        self.0.variant().iter().try_for_each(|variant| write!(f, "/{variant}"))
    }
}

/// A manifest or an index.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Document {
    media_type: Option<String>,
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

impl Document {
    /// It follows from the bytes, whatever a server calls them.
    pub fn media_type(&self) -> &str {
        self.media_type.as_deref().unwrap_or(if self.manifests.is_some() {
            INDEX
        } else {
            MANIFEST
        })
    }

    /// An index's entries that may be for `arch`, the likeliest first: at least one.
    pub fn entries_for(self, arch: Arch) -> Result<Vec<Descriptor>> {
        let (mut fitting, others): (Vec<_>, Vec<_>) =
            self.manifests.into_iter().flatten().partition(|entry| {
                entry.platform.as_ref().is_none_or(|it| it.is_for(arch) && it.is_baseline())
            });
        if fitting.is_empty() {
            let platforms = others.into_iter().filter_map(|entry| entry.platform);
            let platforms = platforms.filter(|it| !it.is_of_attestation()).map(|it| it.to_string());
            let offered = platforms.reduce(|list, next| format!("{list}, {next}"));
            let offered = offered.map(|list| format!(", only for {list}")).unwrap_or_default();
            bail!("it has no image for linux/{}{offered}", arch.names().debian);
        }
        fitting.sort_by_key(|entry| entry.platform.is_none());
        Ok(fitting)
    }
}

pub fn parse<T: DeserializeOwned>(document: &[u8]) -> Result<T> {
    serde_json::from_slice(document).context("one of its JSON documents is malformed")
}

/// Checks what a config says of its image.
pub fn check_platform(config: &[u8], arch: Arch) -> Result<()> {
    let found: Platform = parse(config).ok().context("it is not a container image")?;
    let wanted = arch.names().debian;
    ensure!(found.is_for(arch), "the image is for {found}, and the recipe for linux/{wanted}");
    Ok(())
}

pub struct Image {
    pub index: Option<Digest>,
    pub manifest: Digest,
    pub config: Digest,
    pub layers: Vec<Descriptor>,
}

impl Image {
    /// The image for `arch` that the manifest or index `top` stands for. `read` gives a document,
    /// checked against its digest.
    pub fn select(
        top: Digest,
        arch: Arch,
        read: impl Fn(Kind, &Digest) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let follow = |kind, Descriptor { digest, size, .. }: &Descriptor| {
            let bytes = read(kind, digest)?;
            ensure!(bytes.len() as u64 == *size, "it gives the wrong size for {digest}");
            Ok(bytes)
        };
        let (mut index, mut manifest) = (None, top);
        let mut document: Document = parse(&read(Kind::Manifest, &top)?)?;
        if document.manifests.is_some() {
            let entry = &document.entries_for(arch)?[0];
            (index, manifest) = (Some(top), entry.digest);
            document = parse(&follow(Kind::Manifest, entry)?)?;
            ensure!(document.manifests.is_none(), "it has an index within an index");
        }
        let config = document.config.context("it is in Docker's retired schema 1, or no image")?;
        match (check_platform(&follow(Kind::Blob, &config)?, arch), index) {
            (Err(error), Some(_)) => bail!("its config contradicts its index: {error}"),
            (verdict, _) => verdict?,
        }
        let layers = document.layers.unwrap_or_default();
        Ok(Self { index, manifest, config: config.digest, layers })
    }
}
