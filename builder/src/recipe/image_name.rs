//! The names of container images and of their repositories, by Docker's rules.

use std::fmt;
use std::ops::Deref;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::values::checked_text;
use crate::digest::Digest;

pub const DOCKER_HUB: &str = "docker.io";

checked_text!(
    /// A container image's name in full, as containerd looks it up.
    ImageName,
    |text| {
        in_full(text).with_context(|| {
        format!(
            "{text:?} is not an image name like registry.example/app:1 or app@sha256:…, in lower case"
        )
    })
    }
);

fn in_full(text: &str) -> Option<String> {
    let (name, tag, digest) = split(text);
    let has_host = name.split_once('/').is_some_and(|(first, _)| looks_like_a_host(first));
    let name = if has_host { name.to_owned() } else { format!("{DOCKER_HUB}/{name}") };
    let Repository { scheme: None, host, path } = name.parse().ok()? else { return None };
    let library = if host == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
    let mut full = format!("{host}/{library}{path}");
    if let Some(tag) = tag.or(digest.is_none().then_some("latest")) {
        full += &is_tag(tag).then(|| format!(":{tag}"))?;
    }
    if let Some(digest) = digest {
        full += &format!("@{}", digest.strip_prefix("sha256:")?.parse::<Digest>().ok()?.prefixed());
    }
    Some(full)
}

/// A name, its tag and its digest.
fn split(text: &str) -> (&str, Option<&str>, Option<&str>) {
    let (name, digest) = text.split_once('@').map_or((text, None), |(name, it)| (name, Some(it)));
    match name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
        Some((name, tag)) => (name, Some(tag), digest),
        None => (name, None, digest),
    }
}

fn looks_like_a_host(word: &str) -> bool {
    word == "localhost" || word.contains(|c: char| matches!(c, '.' | ':' | 'A'..='Z'))
}

fn is_host(host: &str) -> bool {
    host.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c))
        && !host.starts_with(['.', '-'])
        && !host.ends_with(':')
        && url::Url::parse(&format!("https://{host}")).is_ok()
}

fn is_path(path: &str) -> bool {
    let is_plain = |c: char| matches!(c, 'a'..='z' | '0'..='9');
    let is_joint = |it: &str| matches!(it, "." | "_" | "__") || it.chars().all(|c| c == '-');
    let is_name = |name: &str| {
        name.starts_with(is_plain) && name.ends_with(is_plain) && name.split(is_plain).all(is_joint)
    };
    path.len() <= 255 && path.split('/').all(is_name)
}

fn is_tag(tag: &str) -> bool {
    tag.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
        && (1..=128).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
}

impl ImageName {
    /// With its registry.
    pub fn repository(&self) -> &str {
        split(self).0
    }

    pub fn tag(&self) -> Option<&str> {
        split(self).1
    }

    pub fn digest(&self) -> Option<Digest> {
        split(self).2?.parse().ok()
    }

    /// Such as `pause`.
    pub fn last_name(&self) -> &str {
        kimg_firstboot::layout::short_name(self)
    }

    /// What no two images of a node may share: the tag if there is one, else the digest.
    pub fn identity(&self) -> &str {
        self.split_once('@').filter(|_| self.tag().is_some()).map_or(self, |(tagged, _)| tagged)
    }
}

/// A place in a registry. Its host is never implied, so nothing is sent to Docker Hub by mistake.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Repository {
    /// Where it is spelled out.
    pub scheme: Option<String>,
    pub host: String,
    pub path: String,
}

impl Repository {
    /// Reads `REPOSITORY[:TAG]`.
    pub fn with_tag(text: &str) -> Result<(Self, String)> {
        let (name, tag, digest) = split(text);
        ensure!(digest.is_none(), "name the image by a tag: its digest follows from its bytes");
        let tag = tag.unwrap_or("latest");
        ensure!(is_tag(tag), "{tag:?} is not a tag: use up to 128 letters, digits and `_.-`");
        Ok((name.parse()?, tag.to_owned()))
    }
}

impl FromStr for Repository {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (scheme, rest) = match text.trim().split_once("://") {
            Some((scheme @ ("http" | "https"), rest)) => (Some(scheme.to_owned()), rest),
            _ => (None, text.trim()),
        };
        let (host, path) = rest.split_once('/').unwrap_or_default();
        ensure!(
            is_host(host) && is_path(path) && (scheme.is_some() || looks_like_a_host(host)),
            "a repository is written with its registry and in lower case, like registry.example/app"
        );
        // A lone word is told from a user's name by its capitals.
        let host = if host.contains('.') { host.to_lowercase() } else { host.to_owned() };
        let host = if host == "index.docker.io" { DOCKER_HUB.to_owned() } else { host };
        Ok(Self { scheme, host, path: path.to_owned() })
    }
}

impl TryFrom<String> for Repository {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.scheme.iter().try_for_each(|scheme| write!(f, "{scheme}://"))?;
        write!(f, "{}/{}", self.host, self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_completed_as_docker_does() {
        let digest = Digest::of("").prefixed();
        for (short, full) in [
            ("app", "docker.io/library/app:latest"),
            ("app:5000", "docker.io/library/app:5000"),
            ("team/a__b--c.d:V1", "docker.io/team/a__b--c.d:V1"),
            ("index.docker.io/app:1", "docker.io/library/app:1"),
            ("Docker.io/app", "docker.io/library/app:latest"),
            ("localhost/app", "localhost/app:latest"),
            ("Host/app", "Host/app:latest"),
            ("[::1]:5000/a/b", "[::1]:5000/a/b:latest"),
            ("app@D", "docker.io/library/app@D"),
            ("a.test:1/app:2@D", "a.test:1/app:2@D"),
        ] {
            let [short, full] = [short, full].map(|it| it.replace("@D", &format!("@{digest}")));
            assert_eq!(in_full(&short).as_ref(), Some(&full));
            assert_eq!(in_full(&full), Some(full));
        }
    }

    #[test]
    fn malformed_names_are_refused() {
        let names = "|App|a.test/|a//b|a/../b|a:|a:-1|a_|a___b|a b|a@sha256:12|https://a.test/b|\
                     me:secret@a.test/b|a.test:port/b";
        names.split('|').for_each(|name| assert_eq!(in_full(name), None, "{name}"));
        assert!(Repository::with_tag("team/app:1").is_err());
    }
}
