//! The lock pins every outside byte by SHA-256. It is sorted, reads well in a diff, names no
//! mirror, and can be checked against its recipe with no network.

mod changes;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail};
pub use changes::changes;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::problem::Problem;
use crate::recipe::{self, AptWord, ImageName, PackageSpec, PackageVersion, WebUrl};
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

/// What a step changed, as a layer in the store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    pub name: String,
    /// Covers the command and the tree that it ran in.
    pub input: Digest,
    pub sha256: Digest,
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

    pub fn write(&self, path: &Path) -> Result<()> {
        let text = format!("# Written by `kimg lock`. Commit it.\n{}", toml::to_string(self)?);
        atomic::write(path, text.as_bytes())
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

    /// All that it pins in the store.
    pub fn digests(&self) -> impl Iterator<Item = Digest> {
        let packages = self.debian.iter().flat_map(|set| &set.package).map(|pin| pin.sha256);
        packages
            .chain(self.conda.iter().map(|pin| pin.sha256))
            .chain(self.download.iter().map(|pin| pin.sha256))
            .chain(self.step.iter().map(|pin| pin.sha256))
    }
}
