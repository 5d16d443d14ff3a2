//! Merges one cloud-config into those before it, by cloud-init's `merge_how`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::config::yaml::Field;

/// A later part replaces each top-level key that it has.
const DEFAULT: &str = "dict(replace)+list()+str()";

/// The options of each merger: `dict`, `list` and `str`.
#[derive(Default)]
pub struct Rules(BTreeMap<String, Vec<String>>);

impl Rules {
    /// Those of a part's own key, then those of its MIME header.
    pub fn new(key: &Field, header: Option<&str>) -> Result<Self> {
        let mut rules = Self::default();
        for item in key.items() {
            let added = match item.value {
                Value::Object(_) => {
                    rules.add(&item.take::<String>("name")?, item.take("settings")?)
                }
                _ => rules.add_all(&item.read::<String>()?),
            };
            added.map_err(|error| item.invalid(format!("is wrong: {error}")))?;
        }
        rules.add_all(header.unwrap_or_default()).context("Merge-Type")?;
        if rules.0.is_empty() {
            rules.add_all(DEFAULT)?;
        }
        Ok(rules)
    }

    fn add_all(&mut self, text: &str) -> Result<()> {
        for rule in text.to_lowercase().split('+').map(str::trim).filter(|rule| !rule.is_empty()) {
            let parts = rule.strip_suffix(')').and_then(|rule| rule.split_once('('));
            let (name, options) = parts.context("write it as in list(append)+dict(no_replace)")?;
            self.add(name, options.split(',').map(|option| option.trim().into()).collect())?;
        }
        Ok(())
    }

    fn add(&mut self, name: &str, options: Vec<String>) -> Result<()> {
        ensure!(["dict", "list", "str"].contains(&name), "the mergers are dict, list and str");
        let options = options.iter().map(|it| it.replace('-', "_").replace("_array", "_list"));
        self.0.entry(name.into()).or_insert(options.collect());
        Ok(())
    }

    fn has(&self, merger: &str, option: &str) -> bool {
        self.0.get(merger).is_some_and(|options| options.iter().any(|it| it == option))
    }

    fn descends(&self, merger: &str, new: &Value) -> bool {
        match new {
            Value::Object(_) => merger == "dict" || self.has(merger, "recurse_dict"),
            Value::Array(_) => self.has(merger, "recurse_list"),
            Value::String(_) => self.has(merger, "recurse_str"),
            _ => false,
        }
    }

    pub fn merge(&self, old: &mut Value, new: Value) {
        match (old, new) {
            (Value::Object(old), Value::Object(new)) => {
                for (key, new) in new {
                    match old.get_mut(&key) {
                        None => drop(old.insert(key, new)),
                        Some(_) if new.is_null() && self.has("dict", "allow_delete") => {
                            old.remove(&key);
                        }
                        Some(old) if self.has("dict", "replace") => *old = new,
                        Some(old) if self.descends("dict", &new) => self.merge(old, new),
                        Some(_) => {}
                    }
                }
            }
            (Value::Array(old), Value::Array(new)) if self.0.contains_key("list") => {
                self.merge_lists(old, new);
            }
            (Value::String(old), Value::String(new)) if self.has("str", "append") => *old += &new,
            (old @ Value::String(_), new) if self.0.contains_key("str") => *old = new,
            _ => {}
        }
    }

    fn merge_lists(&self, old: &mut Vec<Value>, new: Vec<Value>) {
        if self.has("list", "append") {
            old.extend(new);
        } else if self.has("list", "prepend") {
            old.splice(..0, new);
        } else if !self.has("list", "no_replace") {
            for (old, new) in old.iter_mut().zip(new) {
                if self.descends("list", &new) { self.merge(old, new) } else { *old = new }
            }
        }
    }
}
