//! The fleet file, which lists clusters and places add-ons on them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use kimg_firstboot::config::{AddonChoice, Settings, is_label_word};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use toml::Spanned;

use super::file;
use crate::problem::{Document, Place, Problem};
use crate::toml_file::{self, has_key};

type Labels = BTreeMap<String, String>;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Written {
    #[schemars(with = "Vec<Entry>")]
    cluster: Vec<Spanned<Entry>>,
    #[serde(default)]
    #[schemars(with = "Vec<Placement>")]
    addon: Vec<Spanned<Placement>>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Entry {
    file: PathBuf,
    #[serde(default)]
    labels: Labels,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Placement {
    name: String,
    #[serde(default)]
    on: Labels,
    #[serde(default)]
    with: BTreeMap<String, Value>,
}

pub struct Fleet {
    written: Written,
    /// One for each of `written.cluster`.
    pub members: Vec<Member>,
}

pub struct Member {
    pub file: PathBuf,
    /// As its own file has them.
    pub own: Settings,
}

pub fn is_fleet(document: &Document) -> bool {
    has_key(document, "cluster") && !has_key(document, "control")
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

impl Fleet {
    /// `None` if it is a cluster's file.
    pub fn at(path: &Path) -> Result<Option<Self>> {
        let document = toml_file::read(path)?;
        is_fleet(&document).then(|| Self::parse(path, &document)).transpose()
    }

    /// The fleet that a cluster's file names, and that cluster's position in it.
    pub fn around(cluster: &Path, own: &Settings) -> Result<Option<(Self, usize)>> {
        let Some(path) = own.fleet.as_ref().map(|it| cluster.with_file_name(it)) else {
            return Ok(None);
        };
        let fleet = Self::parse(&path, &toml_file::read(&path)?)?;
        let position = fleet.members.iter().position(|it| is_same_file(&it.file, cluster));
        let cause = format!("{} does not list {}", path.display(), cluster.display());
        let position =
            position.context(Problem::new(cause).hint("add it there, or take `fleet` out"))?;
        Ok(Some((fleet, position)))
    }

    fn parse(path: &Path, document: &Arc<Document>) -> Result<Self> {
        let written: Written = toml_file::parse(document)?;
        let problem = |span, cause: String| {
            Problem::new(cause).at(&Place { document: document.clone(), span })
        };
        let mut members: Vec<Member> = Vec::new();
        for entry in &written.cluster {
            let file = path.with_file_name(&entry.get_ref().file);
            let own = file::parse(&toml_file::read(&file)?)?;
            if !own.fleet.as_ref().is_some_and(|it| is_same_file(&file.with_file_name(it), path)) {
                let cause = format!("{} does not name this fleet", file.display());
                bail!(
                    problem(entry.span(), cause)
                        .hint("give it a `fleet` key with the path of this file")
                );
            }
            if let Some(clash) = members.iter().find_map(|other| clash(&other.own, &own)) {
                bail!(
                    problem(entry.span(), clash)
                        .hint("give each cluster a name and ranges of its own")
                );
            }
            members.push(Member { file, own });
        }
        if members.is_empty() {
            bail!(problem(0..0, "the fleet has no cluster".into()).hint("add a [[cluster]]"));
        }
        for placement in &written.addon {
            if !is_label_word(&placement.get_ref().name) {
                let cause = format!("no add-on can be called {:?}", placement.get_ref().name);
                bail!(problem(placement.span(), cause).hint("write its name as the recipe has it"));
            }
            if !written.cluster.iter().any(|it| placement.get_ref().chooses(it.get_ref())) {
                let hint = "correct `on`, or set `enabled = false` in the clusters' files";
                bail!(problem(placement.span(), "no cluster has these labels".into()).hint(hint));
            }
        }
        Ok(Self { written, members })
    }

    /// Those of one member, with all that the fleet says of it.
    pub fn settings(&self, position: usize) -> Settings {
        let mut settings = Settings { fleet: None, ..self.members[position].own.clone() };
        settings.fleet_members = self.members.iter().map(|it| it.own.name.clone()).collect();
        let placements = || self.written.addon.iter().map(Spanned::get_ref);
        let own = self.members.iter().flat_map(|it| it.own.addons.keys());
        for name in BTreeSet::from_iter(placements().map(|it| &it.name).chain(own)) {
            let chosen = |at: usize| {
                placements().filter(move |it| {
                    it.name == *name && it.chooses(self.written.cluster[at].get_ref())
                })
            };
            let own =
                |at: usize| self.members[at].own.addons.get(name).cloned().unwrap_or_default();
            let is_placed = placements().any(|it| it.name == *name);
            let is_on = |at| own(at).enabled.or(is_placed.then(|| chosen(at).next().is_some()));
            let with = chosen(position).flat_map(|it| it.with.clone()).chain(own(position).with);
            let all = self.members.iter().enumerate();
            let in_fleet =
                all.filter_map(|(at, it)| Some((it.own.name.clone(), is_on(at)?))).collect();
            settings.addons.insert(
                name.clone(),
                AddonChoice { enabled: is_on(position), with: with.collect(), in_fleet },
            );
        }
        settings
    }

    /// Its file, for clusters that lie beside it as `NAME.toml`.
    pub fn flattened(&mut self) -> Result<String> {
        for (entry, member) in self.written.cluster.iter_mut().zip(&self.members) {
            entry.get_mut().file = format!("{}.toml", member.own.name).into();
        }
        Ok(toml::to_string(&self.written)?)
    }
}

impl Placement {
    fn chooses(&self, cluster: &Entry) -> bool {
        self.on.iter().all(|(key, value)| cluster.labels.get(key) == Some(value))
    }
}

fn clash(a: &Settings, b: &Settings) -> Option<String> {
    if a.name == b.name {
        return Some(format!("two clusters are called {}", a.name));
    }
    let ranges =
        |of: &Settings| Vec::from_iter(of.families().flat_map(|it| [it.pods, it.services]));
    let (theirs, own) = (ranges(a), ranges(b));
    let pairs = own.iter().flat_map(|own| theirs.iter().map(move |theirs| (own, theirs)));
    let (own, theirs) =
        pairs.into_iter().find(|(own, theirs)| own.contains(*theirs) || theirs.contains(*own))?;
    Some(format!("{}'s range {own} overlaps {}'s {theirs}", b.name, a.name))
}
