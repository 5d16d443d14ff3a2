//! The parts of a recipe that configure the system rather than bring content.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AptWord, KernelArgument, LocalPath, Located, Name, PackageSpec, UnitName, WebUrl};
use crate::path::ImagePath;

/// Where Debian packages come from, for the root and for assembled images alike.
#[derive(Debug, Serialize)]
pub struct Debian {
    pub suite: String,
    pub components: BTreeSet<String>,
    pub security: bool,
    pub updates: bool,
    pub repositories: Vec<Located<AptRepository>>,
    /// Whether the root holds every package that Debian marks essential.
    pub essential: bool,
    /// Packages that the root does without, even where another depends on them.
    pub omit: BTreeSet<PackageSpec>,
    pub scripts: BTreeMap<String, Script>,
}

impl Default for Debian {
    fn default() -> Self {
        Self {
            suite: "trixie".to_owned(),
            components: BTreeSet::from(["main".to_owned()]),
            security: true,
            updates: true,
            repositories: Vec::new(),
            essential: false,
            omit: BTreeSet::new(),
            scripts: BTreeMap::new(),
        }
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AptRepository {
    pub url: WebUrl,
    pub suite: AptWord,
    #[serde(default)]
    pub components: Vec<AptWord>,
    pub key: LocalPath,
}

/// What stands in for the hand-written part of a package's maintainer scripts.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "use \"skip\", \"run\", or a table of `users`, `files` and `enable`")]
pub enum Script {
    Choice(ScriptChoice),
    Effects(Effects),
}

impl Script {
    pub fn is_run(&self) -> bool {
        matches!(self, Self::Choice(ScriptChoice::Run))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ScriptChoice {
    Skip,
    Run,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Effects {
    /// Lines of sysusers.d(5).
    pub users: String,
    /// Lines of tmpfiles.d(5).
    pub files: String,
    pub enable: Vec<UnitName>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Step {
    pub name: Option<Name>,
    pub run: String,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct User {
    pub name: Name,
    pub uid: Option<u32>,
    #[serde(default)]
    pub system: bool,
    #[serde(default)]
    pub groups: Vec<Name>,
    pub home: Option<ImagePath>,
    pub shell: Option<ImagePath>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum UnitState {
    Enabled,
    Disabled,
    Masked,
}

pub type Services = BTreeMap<UnitName, Located<UnitState>>;

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Kernel {
    pub cmdline: Cmdline,
    /// Loaded at every boot.
    pub modules: Vec<Located<Name>>,
    /// Needed to reach the root. Those that the kernel has built in are left out.
    pub initrd_modules: Vec<Located<Name>>,
}

/// Written as one string, or as a list of them.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenCmdline")]
pub struct Cmdline(pub Vec<KernelArgument>);

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "`cmdline` is a string or a list of them")]
enum WrittenCmdline {
    One(String),
    Several(Vec<String>),
}

impl TryFrom<WrittenCmdline> for Cmdline {
    type Error = anyhow::Error;

    fn try_from(written: WrittenCmdline) -> Result<Self> {
        let parts = match written {
            WrittenCmdline::One(part) => vec![part],
            WrittenCmdline::Several(parts) => parts,
        };
        parts.into_iter().map(TryInto::try_into).collect::<Result<_>>().map(Self)
    }
}
