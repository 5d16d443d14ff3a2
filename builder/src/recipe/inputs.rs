//! The entries of a recipe that bring content: files, archives and container images.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ImageName, LocalPath, Located, Mode, PackageSpec, Pattern, WebUrl};
use crate::digest::Digest;
use crate::path::ImagePath;

/// What one tree is put together from.
#[derive(Debug, Default, Serialize)]
pub struct Contents {
    pub packages: Vec<Located<PackageSpec>>,
    pub archives: Vec<Located<Archive>>,
    pub files: Vec<Located<File>>,
    pub remove: Vec<Located<Pattern>>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Url(Download),
    Source(LocalPath),
    Conda(PackageSpec),
}

#[derive(Clone, Debug, Serialize)]
pub struct Download {
    pub url: WebUrl,
    pub sha256: Option<Digest>,
    pub checksums: Option<WebUrl>,
}

impl Origin {
    /// A URL, or else a path.
    pub(super) fn at(
        text: &str,
        sha256: Option<Digest>,
        checksums: Option<WebUrl>,
    ) -> Result<Self> {
        let (url, source) = match text.trim() {
            "" => bail!("the path is empty"),
            url if url.contains("://") => (Some(url::Url::parse(url)?.try_into()?), None),
            _ => (None, Some(LocalPath::written(text))),
        };
        exactly_one(Self::given(url, sha256, checksums, source)?, "a URL and a path")
    }

    /// The origins that an entry gives, of which the caller wants at most one.
    fn given(
        url: Option<WebUrl>,
        sha256: Option<Digest>,
        checksums: Option<WebUrl>,
        source: Option<LocalPath>,
    ) -> Result<impl Iterator<Item = Self>> {
        ensure!(sha256.is_none() || checksums.is_none(), "give `sha256` or `checksums`, not both");
        let is_checked = sha256.is_some() || checksums.is_some();
        ensure!(url.is_some() || !is_checked, "`sha256` and `checksums` go only with a URL");
        let download = url.map(|url| Self::Url(Download { url, sha256, checksums }));
        Ok(download.into_iter().chain(source.map(Self::Source)))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Url(download) => f.write_str(download.url.without_query()),
            Self::Source(path) => path.fmt(f),
            Self::Conda(spec) => f.write_str(spec.name()),
        }
    }
}

fn check_ends(path: &str) -> Result<()> {
    ensure!(path == path.trim(), "{path:?} starts or ends with a space");
    Ok(())
}

fn exactly_one<T>(mut given: impl Iterator<Item = T>, keys: &str) -> Result<T> {
    match (given.next(), given.next()) {
        (Some(one), None) => Ok(one),
        (None, _) => bail!("this entry needs one of {keys}"),
        _ => bail!("this entry takes only one of {keys}"),
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenFile")]
#[schemars(with = "WrittenFile")]
pub struct File {
    pub path: ImagePath,
    #[serde(flatten)]
    pub body: Body,
    pub mode: Option<Mode>,
    pub owner: Option<String>,
    pub replace: bool,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Body {
    From(Origin),
    Text(String),
    Link(String),
    Folder,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WrittenFile {
    path: ImagePath,
    url: Option<WebUrl>,
    sha256: Option<Digest>,
    checksums: Option<WebUrl>,
    source: Option<LocalPath>,
    text: Option<String>,
    link: Option<String>,
    #[serde(default)]
    folder: bool,
    mode: Option<Mode>,
    owner: Option<String>,
    #[serde(default)]
    replace: bool,
}

impl TryFrom<WrittenFile> for File {
    type Error = anyhow::Error;

    fn try_from(file: WrittenFile) -> Result<Self> {
        [&*file.path].into_iter().chain(file.link.as_deref()).try_for_each(check_ends)?;
        let bodies = Origin::given(file.url, file.sha256, file.checksums, file.source)?
            .map(Body::From)
            .chain(file.text.map(Body::Text))
            .chain(file.link.map(Body::Link))
            .chain(file.folder.then_some(Body::Folder));
        let body = exactly_one(bodies, "`url`, `source`, `text`, `link` and `folder = true`")?;
        let WrittenFile { path, mode, owner, replace, .. } = file;
        Ok(Self { path, body, mode, owner, replace })
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenArchive")]
#[schemars(with = "WrittenArchive")]
pub struct Archive {
    pub name: String,
    pub from: Origin,
    pub into: ImagePath,
    pub strip: usize,
    pub include: Vec<Located<Pattern>>,
    pub keep_owners: bool,
    pub replace: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WrittenArchive {
    name: Option<String>,
    url: Option<WebUrl>,
    sha256: Option<Digest>,
    checksums: Option<WebUrl>,
    source: Option<LocalPath>,
    conda: Option<PackageSpec>,
    #[serde(default = "ImagePath::root")]
    into: ImagePath,
    #[serde(default)]
    strip: u8,
    #[serde(default)]
    include: Vec<Located<Pattern>>,
    #[serde(default)]
    keep_owners: bool,
    #[serde(default)]
    replace: bool,
}

impl TryFrom<WrittenArchive> for Archive {
    type Error = anyhow::Error;

    fn try_from(archive: WrittenArchive) -> Result<Self> {
        check_ends(&archive.into)?;
        let origins =
            Origin::given(archive.url, archive.sha256, archive.checksums, archive.source)?
                .chain(archive.conda.map(Origin::Conda));
        let from = exactly_one(origins, "`url`, `source` and `conda`")?;
        let WrittenArchive { name, into, strip, include, keep_owners, replace, .. } = archive;
        let name = name.unwrap_or_else(|| from.to_string());
        Ok(Self { name, from, into, strip: strip.into(), include, keep_owners, replace })
    }
}

/// A container image to bake in.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenImage")]
#[schemars(with = "WrittenImage")]
pub struct Image {
    pub name: ImageName,
    #[serde(flatten)]
    pub body: ImageBody,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ImageBody {
    /// From a registry.
    Ref(ImageName),
    Archive(Origin),
    Assembled(Contents, Process),
}

/// How a container of an assembled image starts.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Process {
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub user: String,
    pub workdir: String,
}

const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

impl Process {
    pub fn search_path(&self) -> &str {
        self.env.get("PATH").map_or(USUAL_PATH, String::as_str)
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct WrittenImage {
    name: Option<ImageName>,
    #[serde(rename = "ref")]
    reference: Option<ImageName>,
    archive: Option<String>,
    sha256: Option<Digest>,
    checksums: Option<WebUrl>,
    packages: Vec<Located<PackageSpec>>,
    archives: Vec<Located<Archive>>,
    files: Vec<Located<File>>,
    remove: Vec<Located<Pattern>>,
    entrypoint: Vec<String>,
    cmd: Vec<String>,
    env: BTreeMap<String, String>,
    user: String,
    workdir: String,
}

impl TryFrom<WrittenImage> for Image {
    type Error = anyhow::Error;

    fn try_from(image: WrittenImage) -> Result<Self> {
        let WrittenImage { packages, archives, files, remove, .. } = image;
        let WrittenImage { entrypoint, cmd, env, user, workdir, .. } = image;
        let has_contents = packages.len() + archives.len() + files.len() > 0;
        let process = Process { entrypoint, cmd, env, user, workdir };
        let is_ready_made = image.archive.is_some() || image.reference.is_some();
        ensure!(
            !is_ready_made || (process == Process::default() && remove.is_empty()),
            "an image from a `ref` or an `archive` is baked as it is, so it takes no other setting"
        );
        let archive = match image.archive {
            Some(text) => Some(Origin::at(&text, image.sha256, image.checksums)?),
            None => Origin::given(None, image.sha256, image.checksums, None)?.next(),
        };
        let assembled =
            ImageBody::Assembled(Contents { packages, archives, files, remove }, process);
        let bodies = archive
            .into_iter()
            .map(ImageBody::Archive)
            .chain(image.reference.clone().map(ImageBody::Ref))
            .chain(has_contents.then_some(assembled));
        let body =
            exactly_one(bodies, "`ref`, `archive` and contents (`packages`, `archives`, `files`)")?;
        let has_digest = image.name.as_ref().is_some_and(|name| name.digest().is_some());
        ensure!(!has_digest, "name this image by a tag: its digest follows from its bytes");
        let Some(name) = image.name.or(image.reference) else { bail!("this image needs a `name`") };
        Ok(Self { name, body })
    }
}
