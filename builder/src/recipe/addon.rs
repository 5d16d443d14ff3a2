//! The entries of a recipe that bring Kubernetes objects.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use kimg_firstboot::addon::{BUILT_IN, Parameter};
use kimg_firstboot::config::DnsName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{ImageName, Located, Name, Origin, WebUrl};
use crate::digest::Digest;
use crate::problem::Problem;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenAddon")]
#[schemars(with = "WrittenAddon")]
pub struct Addon {
    pub name: Name,
    pub source: AddonSource,
    pub namespace: DnsName,
    pub after: Vec<Located<Name>>,
    pub is_network: bool,
    pub is_enabled: bool,
    pub unbaked: Vec<String>,
    pub parameters: BTreeMap<String, Parameter>,
    pub patches: Vec<Located<Patch>>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AddonSource {
    Manifest(Origin),
    /// With its values.
    Chart(Chart, Map<String, Value>),
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Chart {
    /// A folder or an archive.
    At(Origin),
    Listed {
        repository: WebUrl,
        name: String,
        version: String,
    },
    Oci(ImageName),
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Patch {
    pub kind: String,
    pub name: String,
    #[serde(default)]
    pub set: Map<String, Value>,
    #[serde(default)]
    pub drop: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WrittenAddon {
    name: Name,
    manifest: Option<String>,
    chart: Option<String>,
    repository: Option<WebUrl>,
    version: Option<String>,
    sha256: Option<Digest>,
    checksums: Option<WebUrl>,
    values: Option<Map<String, Value>>,
    namespace: Option<DnsName>,
    #[serde(default)]
    after: Vec<Located<Name>>,
    #[serde(default)]
    network: bool,
    enabled: Option<bool>,
    #[serde(default)]
    unbaked: Vec<String>,
    #[serde(default)]
    parameters: BTreeMap<String, Parameter>,
    #[serde(default)]
    patch: Vec<Located<Patch>>,
}

impl WrittenAddon {
    fn source(&self) -> Result<AddonSource> {
        let at = |text| Origin::at(text, self.sha256, self.checksums.clone());
        let chart = match (&self.manifest, &self.chart) {
            (None, Some(chart)) => chart.trim(),
            (Some(manifest), None) => {
                let is_plain =
                    self.values.is_none() && self.repository.is_none() && self.version.is_none();
                ensure!(is_plain, "`values`, `repository` and `version` go only with a `chart`");
                return at(manifest).map(AddonSource::Manifest);
            }
            _ => bail!("an add-on needs one of `manifest` and `chart`"),
        };
        let version = || {
            let is_checked = self.sha256.is_some() || self.checksums.is_some();
            ensure!(!is_checked, "`sha256` and `checksums` go only with a URL");
            Ok(self.version.as_ref().context("this chart needs a `version`")?.trim().to_owned())
        };
        let chart = match (chart.strip_prefix("oci://"), self.repository.clone()) {
            // A tag cannot hold a plus.
            (Some(path), None) => {
                Chart::Oci(format!("{path}:{}", version()?.replace('+', "_")).try_into()?)
            }
            (_, Some(repository)) => {
                Chart::Listed { repository, name: chart.into(), version: version()? }
            }
            (None, None) => {
                ensure!(self.version.is_none(), "`version` goes only with `repository` or oci://");
                Chart::At(at(chart)?)
            }
        };
        Ok(AddonSource::Chart(chart, self.values.clone().unwrap_or_default()))
    }
}

impl TryFrom<WrittenAddon> for Addon {
    type Error = anyhow::Error;

    fn try_from(addon: WrittenAddon) -> Result<Self> {
        for (name, Parameter { r#type, default }) in &addon.parameters {
            ensure!(!BUILT_IN.contains(&&**name), "`{name}` is built in: rename the parameter");
            let fits = default.iter().all(|value| r#type.admits(value));
            ensure!(fits, "the default of `{name}` must be {}", r#type.described());
        }
        for patch in &addon.patch {
            let does_one = patch.drop == patch.set.is_empty();
            ensure!(does_one, "the patch of {} needs one of `set` and `drop`", patch.name);
        }
        Ok(Self {
            source: addon.source()?,
            name: addon.name,
            namespace: addon.namespace.map_or_else(|| "default".parse(), Ok)?,
            after: addon.after,
            is_network: addon.network,
            is_enabled: addon.enabled.unwrap_or(true),
            unbaked: addon.unbaked,
            parameters: addon.parameters,
            patches: addon.patch,
        })
    }
}

impl Addon {
    pub fn origin(&self) -> Option<&Origin> {
        match &self.source {
            AddonSource::Manifest(origin) | AddonSource::Chart(Chart::At(origin), _) => {
                Some(origin)
            }
            AddonSource::Chart(..) => None,
        }
    }

    pub fn is_chart(&self) -> bool {
        matches!(self.source, AddonSource::Chart(..))
    }
}

/// Puts each after those that it waits for.
pub(super) fn in_order(mut addons: Vec<Located<Addon>>) -> Result<Vec<Located<Addon>>, Problem> {
    for addon in &addons {
        for name in &addon.after {
            let Some(other) = addons.iter().find(|other| other.name == name.value) else {
                let problem = name.problem(format!("no add-on is named `{}`", name.value));
                return Err(problem.hint("check the name, or extend the recipe that has it"));
            };
            if addon.is_network && !other.is_network {
                let problem = name.problem("the pod network comes before all other add-ons");
                return Err(problem.hint("give both `network = true`"));
            }
        }
    }
    let mut ordered: Vec<Located<Addon>> = Vec::new();
    while let Some(first) = addons.first() {
        let is_placed = |name: &Located<Name>| ordered.iter().any(|it| it.name == name.value);
        let Some(next) = addons.iter().position(|it| it.after.iter().all(is_placed)) else {
            return Err(first.problem("`after` makes a cycle").hint("take one of its links out"));
        };
        ordered.push(addons.remove(next));
    }
    Ok(ordered)
}
