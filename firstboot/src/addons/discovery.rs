//! Where in the API an object belongs.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::Value;

use crate::api::Api;

/// The resources of each `apiVersion` that has been asked about.
#[derive(Default)]
pub struct Discovery(BTreeMap<String, Value>);

impl Discovery {
    /// Gives it `namespace` if it needs one and has none. `None` for a kind that is not defined yet.
    pub fn place(
        &mut self,
        api: &Api,
        object: &mut Value,
        namespace: &str,
    ) -> Result<Option<String>> {
        let version = object["apiVersion"].as_str().unwrap_or_default().to_owned();
        let root = format!("/{}/{version}", if version.contains('/') { "apis" } else { "api" });
        if !self.0.contains_key(&version) {
            self.0.insert(version.clone(), api.get(&root)?.unwrap_or_default());
        }
        let resources = self.0[&version]["resources"].as_array().into_iter().flatten();
        let mut resources = resources.filter(|it| it["kind"] == object["kind"]);
        let found = resources.find_map(|it| {
            Some((it["name"].as_str().filter(|it| !it.contains('/'))?, it["namespaced"] == true))
        });
        let Some((plural, is_namespaced)) = found else { return Ok(None) };

        let metadata = &mut object["metadata"];
        let own = metadata["namespace"]
            .as_str()
            .filter(|it| !it.is_empty())
            .unwrap_or(namespace)
            .to_owned();
        let scope =
            if is_namespaced { format!("/namespaces/{}", escaped(&own)) } else { String::new() };
        let path = format!(
            "{root}{scope}/{plural}/{}",
            escaped(metadata["name"].as_str().unwrap_or_default())
        );
        if is_namespaced {
            metadata["namespace"] = own.into();
        } else if let Some(metadata) = metadata.as_object_mut() {
            metadata.remove("namespace");
        }
        Ok(Some(path))
    }
}

/// A name may come from a parameter, and must stay one part of the path.
fn escaped(name: &str) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-.:_".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    name.bytes().map(escape).collect()
}

/// The path less its version, since one object has a path in each.
pub fn identity(path: &str) -> String {
    let mut parts: Vec<_> = path.split('/').collect();
    let version = if path.starts_with("/apis/") { 3 } else { 2 };
    parts.drain(version.min(parts.len())..(version + 1).min(parts.len()));
    parts.join("/")
}
