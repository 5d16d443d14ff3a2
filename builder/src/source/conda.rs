//! Drives micromamba, which finds and downloads conda-forge's packages. Each stands alone: its
//! dependencies are left out, since the image's libraries come from Debian.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use walkdir::WalkDir;

use super::client;
use crate::digest::Digest;
use crate::lock::Conda;
use crate::recipe::PackageSpec;
use crate::store::{Shelf, Store};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reply {
    actions: Actions,
    log_history: Vec<Message>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "UPPERCASE")]
struct Actions {
    link: Vec<Record>,
}

#[derive(Deserialize)]
struct Record {
    name: String,
    version: String,
    build: String,
    size: u64,
    sha256: Digest,
}

#[derive(Deserialize)]
struct Message {
    message: String,
}

pub fn resolve(store: &Store, request: &PackageSpec, platform: &str) -> Result<Conda> {
    let key = index_cache_key();
    let _claim = store.claim(&key)?;
    let cache = store.path(Shelf::Clients, &key);
    let records =
        create(store.scratch_folder()?.path(), &[&cache], platform, "--dry-run", request)?;
    let record = records.into_iter().find(|record| record.name == request.name());
    let Record { version, build, size, sha256, .. } = record.context("micromamba chose nothing")?;
    Ok(Conda { request: request.clone(), platform: platform.into(), version, build, size, sha256 })
}

/// Downloads `package` to somewhere under `folder`.
pub fn download(store: &Store, package: &Conda, folder: &Path) -> Result<PathBuf> {
    let Conda { version, build, platform, .. } = package;
    let name = package.request.name();
    let caches = [&*folder.join("packages"), &store.path(Shelf::Clients, &index_cache_key())];
    create(folder, &caches, platform, "--download-only", &format!("{name}=={version}={build}"))?;
    let names = ["conda", "tar.bz2"].map(|suffix| format!("{name}-{version}-{build}.{suffix}"));
    let mut files = WalkDir::new(caches[0]).into_iter().flatten();
    let file = files.find(|file| names.iter().any(|name| file.file_name() == name.as_str()));
    Ok(file.context("micromamba downloaded nothing")?.into_path())
}

fn index_cache_key() -> Digest {
    Digest::of("conda")
}

/// micromamba reads from all `caches`, and writes to the first.
fn create(
    folder: &Path,
    caches: &[&Path],
    platform: &str,
    action: &str,
    spec: &str,
) -> Result<Vec<Record>> {
    fs_err::create_dir_all(caches[0])?;
    let caches: Vec<_> = caches.iter().map(|cache| cache.display().to_string()).collect();
    let output = client::run(
        Command::new("micromamba")
            .args(["create", action, "--yes", "--json", "--no-deps", "--no-pin"])
            .args(["--override-channels", "--channel", "conda-forge", "--platform", platform])
            .arg("--prefix")
            .arg(folder.join("environment"))
            .arg(spec)
            .env("CONDA_PKGS_DIRS", caches.join(","))
            .env("MAMBA_REGISTER_ENVS", "false")
            // Otherwise the choice would depend on the machine that locks.
            .env("CONDA_OVERRIDE_GLIBC", "2.41")
            .env("CONDA_OVERRIDE_ARCHSPEC", "")
            .env("CONDA_OVERRIDE_CUDA", ""),
    )?;
    let reply = serde_json::from_slice::<Reply>(&output.stdout);
    if !output.status.success() {
        let log = reply.unwrap_or_default().log_history.into_iter().map(|it| it.message + "\n");
        bail!("{}", (log.collect::<String>() + &String::from_utf8_lossy(&output.stderr)).trim());
    }
    Ok(reply.context("micromamba's reply is not understood")?.actions.link)
}
