//! Settings that belong to the machine or the site, and so never reach a lock or an image.

use std::env;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;
use url::Url;

use crate::problem::Problem;
use crate::recipe::Repository;
use crate::toml_file;
use crate::web::{Mirrors, Web};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Site {
    pub debian: Debian,
    pub mirrors: Mirrors,
    pub cache: Option<Repository>,
    /// Certificate authorities to trust besides the system's.
    ca: Option<PathBuf>,
    /// The seconds for which a server may be silent.
    timeout: Option<NonZero<u16>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Debian {
    pub mirror: Option<Url>,
    pub security_mirror: Option<Url>,
    pub snapshots: Option<Url>,
    pub keyring: Option<PathBuf>,
}

impl Site {
    pub fn load() -> Result<Self> {
        let usual = user_folder("XDG_CONFIG_HOME", ".config").map(|it| it.join("kimg/config.toml"));
        let Some(path) = setting("KIMG_CONFIG").or(usual.filter(|path| path.exists())) else {
            return Ok(Self::default());
        };
        let site: Self = toml_file::parse(&toml_file::read(&path)?)?;
        Ok(Self { ca: site.ca.map(|ca| path.with_file_name(ca)), ..site })
    }

    pub fn web(&self) -> Web {
        Web::new(self.ca.clone(), Duration::from_secs(self.timeout.map_or(30, NonZero::get).into()))
    }
}

pub fn store_folder() -> Result<PathBuf> {
    let usual = user_folder("XDG_CACHE_HOME", ".cache").map(|cache| cache.join("kimg"));
    let folder = setting("KIMG_STORE").or(usual);
    folder.context(Problem::new("there is no home folder for the store").hint("set KIMG_STORE"))
}

pub fn user_folder(variable: &str, under_home: &str) -> Option<PathBuf> {
    setting(variable).or_else(|| Some(env::home_dir()?.join(under_home)))
}

pub fn setting(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}
