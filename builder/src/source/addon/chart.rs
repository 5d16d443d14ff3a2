//! Gets a chart, so that Helm itself needs no network.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::addon::yaml;
use crate::digest::Digest;
use crate::lock::{Lock, Pin};
use crate::oci::{self, Kind};
use crate::problem::Place;
use crate::recipe::{Chart, ImageName, Origin, WebUrl};
use crate::source::Sources;
use crate::unpack::local;

const CHART_LAYER: &str = "application/vnd.cncf.helm.chart.content.v1.tar+gzip";

#[derive(Deserialize)]
struct Index {
    entries: BTreeMap<String, Vec<Release>>,
}

#[derive(Deserialize)]
struct Release {
    version: String,
    #[serde(default)]
    urls: Vec<String>,
    #[serde(default)]
    digest: String,
}

impl Sources<'_> {
    /// Puts its archive or folder under `folder`.
    pub(super) fn lay_out_chart(
        &self,
        chart: &Chart,
        place: &Place,
        lock: &Lock,
        afresh: bool,
        folder: &Path,
    ) -> Result<PathBuf> {
        let path = folder.join("chart");
        let archive = match chart {
            Chart::At(Origin::Source(source)) => {
                for (name, bytes) in local::read_files(self.recipe, source, |_| true)? {
                    let file = folder.join(format!("chart{name}").trim_end_matches('/'));
                    fs_err::create_dir_all(file.parent().unwrap_or(folder))?;
                    fs_err::write(file, bytes)?;
                }
                return Ok(path);
            }
            Chart::At(origin) => self.fetch_origin(origin, place, lock)?,
            Chart::Listed { repository, name, version } => {
                self.fetch_listed(repository, (name, version), place, afresh)?
            }
            Chart::Oci(reference) => self.pull_chart(reference, afresh)?,
        };
        std::io::copy(&mut self.store.open_download(&archive)?, &mut fs_err::File::create(&path)?)?;
        Ok(path)
    }

    fn fetch_listed(
        &self,
        repository: &WebUrl,
        (name, version): (&str, &str),
        place: &Place,
        afresh: bool,
    ) -> Result<Digest> {
        let url = format!("{}/index.yaml", repository.without_query().trim_end_matches('/'));
        let url = WebUrl::try_from(url::Url::parse(&url)?)?;
        let text =
            yaml::text(self.store.open_download(&self.fetch_unpinned(&url, place, afresh)?)?)?;
        let index: Index = yaml_serde::from_str(&text).with_context(|| url.to_string())?;
        let is_it =
            |it: &&Release| it.version.trim_start_matches('v') == version.trim_start_matches('v');
        let release = index.entries.get(name).into_iter().flatten().find(is_it);
        // The index may have grown since it was stored.
        if release.is_none() && !afresh && !self.offline {
            return self.fetch_listed(repository, (name, version), place, true);
        }
        let release = release.with_context(|| format!("{url} does not list {name} {version}"))?;
        let url =
            WebUrl::try_from(url.join(release.urls.first().context("it is listed with no URL")?)?)?;
        match release.digest.trim_start_matches("sha256:").parse() {
            Ok(sha256) => self.fetch_url(&Pin::new(url, sha256, None), place).map(|()| sha256),
            Err(_) => self.fetch_unpinned(&url, place, afresh),
        }
    }

    fn pull_chart(&self, reference: &ImageName, afresh: bool) -> Result<Digest> {
        let manifest = self.store.open_download(&self.follow_tag(reference, afresh)?)?;
        let manifest: Value = serde_json::from_reader(std::io::BufReader::new(manifest))?;
        let mut layers = manifest["layers"].as_array().into_iter().flatten();
        let layer = layers
            .find(|it| it["mediaType"] == CHART_LAYER)
            .with_context(|| format!("{reference} is not a chart"))?;
        let oci::Descriptor { digest, size, .. } = Deserialize::deserialize(layer)?;
        self.pull(reference, Kind::Blob, &Pin::new(reference, digest, size)).map(|()| digest)
    }
}
