//! Which versions of an image's components are known to work together.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use semver::{Op, Version, VersionReq};
use serde::{Deserialize, Serialize};

use super::{Located, Name, PackageSpec};
use crate::problem::{Problem, suggestion};

#[derive(Debug, Default, Serialize)]
pub struct Versions {
    pub components: BTreeMap<Name, Located<Component>>,
    pub supported: Vec<Located<Supported>>,
    pub waived: Vec<Located<Name>>,
}

/// Where a component's version is found.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields, expecting = "use a version in quotes, or { package = … }")]
pub enum Component {
    Stated(String),
    Locked { package: PackageSpec },
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Supported {
    pub name: Name,
    /// It must be in one of these.
    versions: Vec<Range>,
    /// The rule holds only while these other components are in their ranges.
    #[serde(default)]
    when: BTreeMap<Name, Range>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "VersionReq")]
#[schemars(with = "String")]
struct Range(VersionReq);

impl TryFrom<VersionReq> for Range {
    type Error = anyhow::Error;

    fn try_from(range: VersionReq) -> Result<Self> {
        // To Cargo, a bare 1.34 also means 1.35.
        let is_plain = range.comparators.iter().all(|it| it.op != Op::Caret);
        ensure!(is_plain, "write a range like \"1.34.*\", \"=1.34.3\" or \">=1.7.28, <1.8\"");
        Ok(Self(range))
    }
}

impl Range {
    fn holds(&self, version: &str) -> bool {
        Version::parse(version).is_ok_and(|version| self.0.matches(&version))
    }
}

impl Component {
    pub fn version<'a>(&'a self, locked: impl Fn(&str) -> Option<&'a str>) -> Option<&'a str> {
        match self {
            Self::Stated(version) => Some(version.trim()),
            Self::Locked { package } => locked(package.name()).map(upstream),
        }
    }
}

impl Versions {
    /// `locked` gives a Debian package's version. A component without one is not judged.
    pub fn check<'a>(&'a self, locked: impl Fn(&str) -> Option<&'a str>) -> Result<(), Problem> {
        for name in &self.waived {
            self.component(name, name)?;
        }
        let version = |component: &'a Component| component.version(&locked);
        for rule in &self.supported {
            let (name, component) = (&rule.name, self.component(&rule.name, rule)?);
            let mut applies = self.waived.iter().all(|waived| waived.value != *name);
            let mut beside = String::new();
            for (other, range) in &rule.when {
                let found = version(self.component(other, rule)?).unwrap_or_default();
                applies &= range.holds(found);
                beside += &format!(" with {other} {found}");
            }
            let Some(found) = version(component).filter(|_| applies) else { continue };
            if !rule.versions.iter().any(|range| range.holds(found)) {
                let ranges: Vec<_> = rule.versions.iter().map(|it| format!("`{}`", it.0)).collect();
                let hint = format!(
                    "use a version in {}, or take the risk with `waive = [\"{name}\"]`",
                    ranges.join(" or ")
                );
                let cause = format!("{name} {found} is not supported{beside}");
                return Err(component.problem(cause).at(&rule.place).hint(hint));
            }
        }
        Ok(())
    }

    fn component<T>(&self, name: &Name, by: &Located<T>) -> Result<&Located<Component>, Problem> {
        self.components.get(name).ok_or_else(|| {
            let hint = suggestion(
                name,
                self.components.keys().map(|name| &**name),
                "give its version under [versions]",
            );
            by.problem(format!("no component is named `{name}`")).hint(hint)
        })
    }
}

/// `1.7.24` of Debian's `2:1.7.24~ds1-6`.
fn upstream(version: &str) -> &str {
    let version = version.split_once(':').map_or(version, |(_epoch, rest)| rest);
    version.split(|c: char| !c.is_ascii_digit() && c != '.').next().unwrap_or_default()
}
