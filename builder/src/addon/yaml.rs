//! Reads Kubernetes objects as kubectl would.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::path::ImagePath;

const MAX_BYTES: u64 = 64 << 20;
const MAX_MEMORY: usize = 1 << 30;

/// Of a folder's files. A file that is named by itself is `/`.
pub fn is_manifest(path: &ImagePath) -> bool {
    let name = path.to_lowercase();
    let is_yaml = [".yaml", ".yml", ".json"].iter().any(|suffix| name.ends_with(suffix));
    name == "/" || is_yaml && !name.contains("/.")
}

pub fn text(file: impl Read) -> Result<String> {
    let text = std::io::read_to_string(file.take(MAX_BYTES + 1)).context("save it as UTF-8")?;
    ensure!(text.len() as u64 <= MAX_BYTES, "it is over 64 MiB");
    let text = text.trim_start_matches('\u{feff}');
    kimg_firstboot::yaml_bounds::check(text, MAX_MEMORY).map(|()| text.into())
}

pub fn objects(file: impl Read) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for (document, number) in yaml_serde::Deserializer::from_str(&text(file)?).zip(1..) {
        let mut document = yaml_serde::Value::deserialize(document)?;
        document.apply_merge()?;
        add(serde_json::to_value(document)?, &mut objects)
            .with_context(|| format!("document {number}"))?;
    }
    Ok(objects)
}

fn add(mut object: Value, objects: &mut Vec<Value>) -> Result<()> {
    let is_list = object["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
    if let Some(Value::Array(items)) = object.get_mut("items").filter(|_| is_list).map(Value::take)
    {
        return items.into_iter().try_for_each(|item| add(item, objects));
    }
    if object.is_null() {
        return Ok(());
    }
    for pointer in ["/apiVersion", "/kind", "/metadata/name"] {
        let key = pointer[1..].replace('/', ".");
        ensure!(object.pointer(pointer).is_some_and(Value::is_string), "it has no `{key}`");
    }
    object.as_object_mut().map(|fields| fields.remove("status"));
    read_modes(&mut object, false);
    objects.push(object);
    Ok(())
}

/// To Kubernetes, which reads YAML 1.1, a volume's `0440` is a number.
fn read_modes(value: &mut Value, is_in_volume: bool) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|it| read_modes(it, is_in_volume)),
        Value::Object(fields) => {
            for (key, value) in fields {
                let is_mode = is_in_volume && (key == "mode" || key == "defaultMode");
                let digits = value.as_str().and_then(|it| it.strip_prefix('0')).filter(|_| is_mode);
                match digits.and_then(|it| u32::from_str_radix(it, 8).ok()) {
                    Some(mode) => *value = mode.into(),
                    None => read_modes(value, is_in_volume || key == "volumes"),
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn lists_merges_and_octal_modes_are_read() {
        let text = "\u{feff}---\r\n# nothing\r\n---\r\nkind: List\r\nitems:\r\n\
                    - { apiVersion: v1, kind: Pod, metadata: &m { name: a }, status: {},\r\n\
                    \x20   data: { <<: *m, 80: b, mode: '0644' }, volumes: [{ defaultMode: 0440 }] }";
        let data = json!({ "name": "a", "80": "b", "mode": "0644" });
        let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "a" }, "data": data, "volumes": [{ "defaultMode": 0o440 }] });
        assert_eq!(objects(text.as_bytes()).unwrap(), [pod]);
    }
}
