//! Makes an add-on's YAML into the objects that a control plane applies.

mod patch;
pub mod yaml;

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use kimg_firstboot::addon::{BUILT_IN, placeholder, title};
use serde_json::Value;

use crate::digest::Digest;
use crate::problem::{Problem, suggestion};
use crate::recipe::{Addon, AddonSource, ImageName, Located, Origin, Recipe};
use crate::store::Store;
use crate::unpack::local;

/// An add-on's objects, patched and in the order to apply them in.
pub struct Objects(pub Vec<Value>);

impl Objects {
    /// `pinned` is the YAML in the store. Only a local manifest has none.
    pub fn of(
        addon: &Located<Addon>,
        pinned: Option<Digest>,
        recipe: &Recipe,
        store: &Store,
    ) -> Result<Self> {
        let read = || match (&addon.source, pinned) {
            (AddonSource::Manifest(Origin::Source(source)), _) => {
                let files = local::read_files(recipe, source, yaml::is_manifest)?;
                let parse = |(path, bytes): &(_, Vec<u8>)| {
                    let name = || format!("{source}{path}").trim_end_matches('/').to_owned();
                    yaml::objects(&bytes[..]).with_context(name)
                };
                Ok(files.iter().map(parse).collect::<Result<Vec<_>>>()?.concat())
            }
            (_, pinned) => {
                yaml::objects(store.open_download(&pinned.context("it is not locked")?)?)
            }
        };
        read().and_then(|objects| Self::new(addon, objects)).map_err(|error| {
            if error.is::<Problem>() {
                return error;
            }
            let problem = addon.problem(format!("cannot take in the add-on {}", addon.name));
            problem.hint("correct it there, or with an [[addon.patch]]").around(error)
        })
    }

    fn new(addon: &Located<Addon>, mut objects: Vec<Value>) -> Result<Self> {
        objects.retain(|it| {
            hooks(it).is_none_or(|it| it.contains("install") || it.contains("upgrade"))
        });
        addon.patches.iter().try_for_each(|it| patch::apply(it, &mut objects))?;
        ensure!(!objects.is_empty() || addon.is_chart(), "it has no object");
        let mut seen = BTreeSet::new();
        for object in &objects {
            let namespace =
                object["metadata"]["namespace"].as_str().unwrap_or(addon.namespace.as_str());
            let is_optional = !object["metadata"]["annotations"]["kimg/if"].is_null();
            let is_new = seen.insert((group(object), namespace, title(object)));
            ensure!(is_new || is_optional, "it has {} twice", title(object));
            check_placeholders(addon, object)?;
        }
        objects.sort_by_key(Turn::of);
        Ok(Self(objects))
    }

    /// Those that containers name, less `${kimg.image.NAME}` and the add-on's `unbaked`.
    pub fn images(&self, addon: &Located<Addon>) -> Result<BTreeSet<ImageName>> {
        let is_baked = |image: &&str| {
            let name = image.strip_circumfix("${kimg.image.", '}');
            name.is_none_or(|it| it.contains('}'))
                && addon.unbaked.iter().all(|it| it != "*" && it != image)
        };
        let workloads = self.0.iter().filter(|it| Turn::of(it) != Turn::Definition);
        let names =
            workloads.flat_map(images_in).filter(is_baked).map(|it| it.to_owned().try_into());
        names.collect::<Result<_>>().with_context(|| {
            addon
                .problem(format!("cannot bake an image of {}", addon.name))
                .hint("list it in `unbaked`")
        })
    }

    /// The `NAME` of each `${kimg.image.NAME}`.
    pub fn needed_images(&self) -> Vec<String> {
        let names = self.0.iter().flat_map(placeholder::names_in);
        let names: BTreeSet<_> = names.filter_map(|it| it.strip_prefix("image.")).collect();
        names.into_iter().map(String::from).collect()
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    Namespace,
    Definition,
    /// A token's Secret is deleted if its account is not there.
    Account,
    Setting,
    Workload,
    Custom,
    Job,
    /// Until its server runs, it would refuse the rest.
    Webhook,
}

impl Turn {
    fn of(object: &Value) -> Self {
        let group = group(object);
        match object["kind"].as_str().unwrap_or_default() {
            _ if group.contains('.') && !group.ends_with(".k8s.io") => Self::Custom,
            "Namespace" => Self::Namespace,
            "CustomResourceDefinition" => Self::Definition,
            "ServiceAccount" => Self::Account,
            "Job" if !hooks(object).is_some_and(|it| it.contains("pre-")) => Self::Job,
            "CronJob" | "DaemonSet" | "Deployment" | "Job" | "Pod" | "ReplicaSet"
            | "StatefulSet" => Self::Workload,
            "APIService" | "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration" => {
                Self::Webhook
            }
            _ => Self::Setting,
        }
    }
}

fn group(object: &Value) -> &str {
    object["apiVersion"].as_str().and_then(|it| it.split_once('/')).unwrap_or_default().0
}

fn hooks(object: &Value) -> Option<&str> {
    object["metadata"]["annotations"]["helm.sh/hook"].as_str()
}

/// At any depth, since custom objects hold pods' specs too.
fn images_in(value: &Value) -> Vec<&str> {
    let own =
        ["initContainers", "containers"].into_iter().filter_map(|key| value.get(key)?.as_array());
    let inner = value.as_object().into_iter().flat_map(|it| it.values());
    let inner = inner.chain(value.as_array().into_iter().flatten()).flat_map(images_in);
    own.flatten()
        .filter_map(|it| it["image"].as_str())
        .filter(|it| !it.is_empty())
        .chain(inner)
        .collect()
}

fn check_placeholders(addon: &Located<Addon>, object: &Value) -> Result<()> {
    let known = || addon.parameters.keys().map(String::as_str).chain(BUILT_IN);
    for name in placeholder::names_in(object) {
        if !name.starts_with("image.") && known().all(|it| it != name) {
            let hint = suggestion(name, known(), "declare it under the add-on's `parameters`");
            bail!(
                addon
                    .problem(format!(
                        "{} uses `${{kimg.{name}}}`, which has no value",
                        title(object)
                    ))
                    .hint(hint)
            );
        }
    }
    Ok(())
}
