//! Changes an object that someone else wrote.

use anyhow::{Result, bail};
use kimg_firstboot::addon::title;
use serde_json::Value;

use crate::problem::suggestion;
use crate::recipe::{Located, Patch};

pub fn apply(patch: &Located<Patch>, objects: &mut Vec<Value>) -> Result<()> {
    let (wanted, titles) =
        (format!("{} {}", patch.kind, patch.name), Vec::from_iter(objects.iter().map(title)));
    if !titles.contains(&wanted) {
        let hint =
            suggestion(&wanted, titles.iter().map(String::as_str), "check its `kind` and `name`");
        bail!(patch.problem(format!("the add-on has no {wanted}")).hint(hint));
    }
    objects.retain(|it| !patch.drop || title(it) != wanted);
    for object in objects.iter_mut().filter(|it| title(it) == wanted) {
        merge(object, &patch.set.clone().into());
    }
    Ok(())
}

fn merge(target: &mut Value, change: &Value) {
    let are_named =
        |items: &[Value]| !items.is_empty() && items.iter().all(|it| it["name"].is_string());
    match (target, change) {
        (Value::Object(fields), Value::Object(changes)) => {
            changes
                .iter()
                .for_each(|(key, it)| merge(fields.entry(key).or_insert(Value::Null), it));
        }
        (Value::Array(items), Value::Array(changes)) if are_named(changes) => {
            for change in changes {
                match items.iter_mut().find(|item| item["name"] == change["name"]) {
                    Some(item) => merge(item, change),
                    None => items.push(change.clone()),
                }
            }
        }
        (target, _) => *target = change.clone(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn lists_merge_by_name_or_are_replaced() {
        let mut object = json!({ "named": [{ "name": "a", "x": 1 }], "plain": [1], "kept": 1 });
        super::merge(
            &mut object,
            &json!({ "named": [{ "name": "b" }, { "name": "a", "y": 2 }], "plain": [2] }),
        );
        let named = json!([{ "name": "a", "x": 1, "y": 2 }, { "name": "b" }]);
        assert_eq!(object, json!({ "named": named, "plain": [2], "kept": 1 }));
    }
}
