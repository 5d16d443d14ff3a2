//! The lock pins every outside byte by SHA-256. It is sorted, reads well in a diff, names no
//! mirror, and can be checked against its recipe with no network.

mod changes;
mod locking;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail};
pub use changes::changes;
pub use locking::Locking;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::oci::{Kind, MAX_DOCUMENT};
use crate::problem::Problem;
use crate::recipe::{self, AptWord, Arch, ImageName, Origin, PackageSpec, PackageVersion, WebUrl};
use crate::{atomic, toml_file};

const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Lock {
    version: Version,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<Digest>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub debian: Vec<PackageSet>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub conda: BTreeSet<Conda>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub download: BTreeSet<Download>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub image: BTreeSet<Image>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub addon: Vec<Addon>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub step: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Version(u32);

impl Default for Version {
    fn default() -> Self {
        Self(VERSION)
    }
}

/// The Debian packages of the root, or of one assembled image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PackageSet {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<ImageName>,
    /// Covers all that the recipe asked of apt.
    pub request: Digest,
    /// A moment when Debian's archive held these packages, as its snapshots name it.
    pub snapshot: AptWord,
    pub package: Vec<Package>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Package {
    pub name: PackageSpec,
    pub version: PackageVersion,
    pub size: u64,
    pub sha256: Digest,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Conda {
    pub request: PackageSpec,
    pub platform: String,
    pub version: String,
    pub build: String,
    pub size: u64,
    pub sha256: Digest,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Download {
    pub url: WebUrl,
    /// The list that the hash came from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checksums: Option<WebUrl>,
    pub sha256: Digest,
}

/// An image of a registry, for one platform.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Image {
    #[serde(rename = "ref")]
    pub reference: ImageName,
    pub arch: Arch,
    /// What the reference stood for, if that was a list of platforms.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<Digest>,
    pub manifest: Digest,
    pub config: Digest,
    pub layer: Vec<Layer>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layer {
    pub size: u64,
    pub sha256: Digest,
}

/// The YAML of a chart, or of a manifest at a URL.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Addon {
    pub name: String,
    /// Covers its entry in the recipe, its files and Helm.
    pub input: Digest,
    pub sha256: Digest,
    /// Those that it names, to be baked.
    pub images: BTreeSet<ImageName>,
}

/// What a step changed, as a layer in the store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    pub name: String,
    /// Covers the command and the tree that it ran in.
    pub input: Digest,
    pub sha256: Digest,
}

/// Anything that a lock pins in the store.
pub struct Pin {
    pub name: String,
    pub sha256: Digest,
    pub max_size: Option<u64>,
}

impl Pin {
    pub fn new(name: impl ToString, sha256: Digest, max_size: impl Into<Option<u64>>) -> Self {
        Self { name: name.to_string(), sha256, max_size: max_size.into() }
    }

    pub fn document(image: &ImageName, sha256: Digest) -> Self {
        Self::new(format!("the metadata of {image}"), sha256, MAX_DOCUMENT)
    }
}

impl Package {
    pub fn pin(&self) -> Pin {
        Pin::new(format!("{} {}", self.name, self.version), self.sha256, self.size)
    }
}

impl Conda {
    pub fn pin(&self) -> Pin {
        Pin::new(format!("{} {}", self.request.name(), self.version), self.sha256, self.size)
    }
}

impl Download {
    pub fn pin(&self) -> Pin {
        Pin::new(&self.url, self.sha256, None)
    }
}

impl Image {
    /// The digest that the registry gives for the reference.
    pub fn top(&self) -> Digest {
        self.index.unwrap_or(self.manifest)
    }

    /// [`Self::top`] comes first.
    pub fn pins(&self) -> impl Iterator<Item = (Kind, Pin)> {
        let image = &self.reference;
        let manifests =
            self.index.into_iter().chain([self.manifest]).map(|it| (Kind::Manifest, it));
        let documents = manifests.chain([(Kind::Blob, self.config)]);
        let layers = self.layer.iter().zip(1..).map(move |(layer, number)| {
            (Kind::Blob, Pin::new(format!("layer {number} of {image}"), layer.sha256, layer.size))
        });
        documents.map(|(kind, sha256)| (kind, Pin::document(image, sha256))).chain(layers)
    }
}

impl Lock {
    pub fn read(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
        }
        let document = toml_file::read(path)?;
        let hint = "restore the lock from version control, or delete it to lock afresh";
        let Head { version } = toml_file::parse(&document).map_err(|error| error.hint(hint))?;
        if version != VERSION {
            let cause =
                format!("{} is of version {version}; this kimg reads {VERSION}", document.name);
            bail!(Problem::new(cause).hint("upgrade kimg"));
        }
        Ok(toml_file::parse(&document).map_err(|error| error.hint(hint))?)
    }

    pub fn text(&self) -> Result<String> {
        Ok(format!("# Written by `kimg lock`. Commit it.\n{}", toml::to_string(self)?))
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        atomic::write(path, self.text()?.as_bytes())
    }

    /// Of one of the root's Debian packages.
    pub fn version_of(&self, name: &str) -> Option<&str> {
        Some(&self.packages(None)?.package.iter().find(|it| &*it.name == name)?.version)
    }

    pub fn packages(&self, image: Option<&ImageName>) -> Option<&PackageSet> {
        self.debian.iter().find(|set| set.image.as_ref() == image)
    }

    pub fn conda(&self, request: &PackageSpec) -> Option<&Conda> {
        self.conda.iter().find(|pin| pin.request == *request)
    }

    pub fn download(&self, wanted: &recipe::Download) -> Option<&Download> {
        self.download.iter().find(|pin| {
            (&pin.url, &pin.checksums) == (&wanted.url, &wanted.checksums)
                && wanted.sha256.is_none_or(|sha256| sha256 == pin.sha256)
        })
    }

    pub fn image(&self, reference: &ImageName) -> Option<&Image> {
        self.image.iter().find(|pin| pin.reference == *reference)
    }

    pub fn addon(&self, name: &str) -> Option<&Addon> {
        self.addon.iter().find(|pin| pin.name == name)
    }

    /// A local file has none.
    pub fn of_origin(&self, origin: &Origin) -> Option<Digest> {
        match origin {
            Origin::Url(download) => Some(self.download(download)?.sha256),
            Origin::Conda(request) => Some(self.conda(request)?.sha256),
            Origin::Source(_) => None,
        }
    }

    pub fn pins(&self) -> impl Iterator<Item = Pin> {
        let addon = |it: &Addon| Pin::new(format!("add-on {}", it.name), it.sha256, None);
        let packages = self.debian.iter().flat_map(|set| &set.package).map(Package::pin);
        let step = |step: &Step| Pin::new(format!("step {}", step.name), step.sha256, None);
        packages
            .chain(self.conda.iter().map(Conda::pin))
            .chain(self.download.iter().map(Download::pin))
            .chain(self.image.iter().flat_map(Image::pins).map(|(_, pin)| pin))
            .chain(self.addon.iter().map(addon))
            .chain(self.step.iter().map(step))
    }

    pub fn digests(&self) -> impl Iterator<Item = Digest> {
        self.pins().map(|pin| pin.sha256)
    }
}
