//! Decides where apt looks for a recipe's packages.

use std::process::Command;
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::Serialize;

use super::client;
use crate::problem::Problem;
use crate::recipe::{AptWord, LocalPath, Recipe, builtin};
use crate::site::Site;

const SNAPSHOTS: &str = "https://snapshot.debian.org/archive";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub struct Mirrors {
    main: Mirror,
    security: Mirror,
}

#[derive(Clone, Serialize)]
pub struct Mirror {
    pub url: String,
    /// A snapshot's index is expired by nature.
    pub is_snapshot: bool,
}

#[derive(Serialize)]
pub struct AptSource {
    pub mirror: Mirror,
    pub suite: String,
    pub components: Vec<String>,
    pub key: Vec<u8>,
}

/// The present, as snapshots name it.
pub fn now() -> Result<AptWord> {
    let now = humantime::format_rfc3339_seconds(SystemTime::now());
    now.to_string().replace(['-', ':'], "").try_into()
}

impl Mirrors {
    /// The user's setting, else the machine's own, else Debian's snapshots.
    pub fn current(site: &Site) -> Result<Self> {
        let targets = ["indextargets", "--format", "$(LABEL) $(REPO_URI)"];
        let output = client::run(Command::new("apt-get").args(targets))?;
        let machines = String::from_utf8_lossy(&output.stdout);
        let choose = |setting: &Option<url::Url>, label: &str, snapshot| {
            let own = machines.lines().filter_map(|line| line.rsplit_once(' '));
            let own = own.filter(|(its_label, _)| *its_label == label).map(|(_, url)| url);
            match setting.iter().map(url::Url::as_str).chain(own).next() {
                Some(url) => Mirror { url: url.to_owned(), is_snapshot: false },
                None => snapshot,
            }
        };
        let Self { main, security } = Self::snapshot(site, &now()?);
        Ok(Self {
            main: choose(&site.debian.mirror, "Debian", main),
            security: choose(&site.debian.security_mirror, "Debian-Security", security),
        })
    }

    pub fn snapshot(site: &Site, moment: &AptWord) -> Self {
        let base = site.debian.snapshots.as_ref().map_or(SNAPSHOTS, url::Url::as_str);
        let mirror = |archive| Mirror {
            url: site.mirrors.first(&format!("{}/{archive}/{moment}/", base.trim_end_matches('/'))),
            is_snapshot: true,
        };
        Self { main: mirror("debian"), security: mirror("debian-security") }
    }
}

pub fn list(recipe: &Recipe, site: &Site, mirrors: &Mirrors) -> Result<Vec<AptSource>> {
    let debian = &recipe.debian;
    let hint = "install debian-archive-keyring, or set `keyring` under [debian] in kimg's config";
    let key = fs_err::read(site.debian.keyring.as_deref().unwrap_or(KEYRING.as_ref()))
        .context(Problem::new("Debian's archive keys are missing").hint(hint))?;

    let is_release = !matches!(debian.suite.as_str(), "unstable" | "sid" | "experimental");
    let suites = [
        (true, &mirrors.main, ""),
        (debian.updates && is_release, &mirrors.main, "-updates"),
        (debian.security && is_release, &mirrors.security, "-security"),
    ];
    let official = suites.into_iter().filter(|(is_on, ..)| *is_on).map(|(_, mirror, suffix)| {
        Ok(AptSource {
            mirror: mirror.clone(),
            suite: format!("{}{suffix}", debian.suite),
            components: debian.components.iter().cloned().collect(),
            key: key.clone(),
        })
    });
    let extra = debian.repositories.iter().map(|repository| {
        let key = match recipe.home.locate(&repository.key)? {
            LocalPath::Disk(path) => fs_err::read(path).ok(),
            LocalPath::Builtin(name) => builtin::file(&name).map(Vec::from),
        };
        let hint = "save the repository's public key as a file beside the recipe";
        let cause = format!("cannot read the key {}", repository.key);
        let mut components: Vec<_> =
            repository.components.iter().map(|it| it.to_string()).collect();
        if components.is_empty() && !repository.suite.ends_with('/') {
            components.push("main".to_owned());
        }
        Ok(AptSource {
            mirror: Mirror { url: site.mirrors.first(repository.url.as_str()), is_snapshot: false },
            suite: repository.suite.to_string(),
            components,
            key: key.ok_or_else(|| repository.problem(cause).hint(hint))?,
        })
    });
    official.chain(extra).collect()
}
