//! Settings that belong to the machine or the site, and so never reach a lock or an image.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Deserialize;
use url::Url;

use crate::problem::Problem;
use crate::toml_file;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Site {
    pub debian: Debian,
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
        let usual = user_folder("XDG_CONFIG_HOME", ".config").map(|kimg| kimg.join("config.toml"));
        match setting("KIMG_CONFIG").or(usual.filter(|path| path.exists())) {
            Some(path) => Ok(toml_file::parse(&toml_file::read(&path)?)?),
            None => Ok(Self::default()),
        }
    }
}

pub fn store_folder() -> Result<PathBuf> {
    let folder = setting("KIMG_STORE").or_else(|| user_folder("XDG_CACHE_HOME", ".cache"));
    folder.context(Problem::new("there is no home folder for the store").hint("set KIMG_STORE"))
}

fn user_folder(variable: &str, under_home: &str) -> Option<PathBuf> {
    Some(setting(variable).or_else(|| Some(env::home_dir()?.join(under_home)))?.join("kimg"))
}

fn setting(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}
