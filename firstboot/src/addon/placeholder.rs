//! Fills in `${kimg.NAME}`. It works on parsed objects, and never looks again at what it has put in.

use anyhow::{Context, Result};
use serde_json::Value;

pub const OPENING: &str = "${kimg.";

pub type Lookup<'a> = &'a dyn Fn(&str) -> Result<Value>;

/// Text, and the name of the placeholder that follows it.
fn pieces(mut text: &str) -> Vec<(&str, Option<&str>)> {
    let mut pieces = Vec::new();
    while let Some((before, (name, after))) =
        text.split_once(OPENING).and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    {
        pieces.push((before, Some(name)));
        text = after;
    }
    pieces.extend((!text.is_empty()).then_some((text, None)));
    pieces
}

pub fn names_in(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => pieces(text).into_iter().filter_map(|(_, name)| name).collect(),
        Value::Array(items) => items.iter().flat_map(names_in).collect(),
        Value::Object(table) => table.values().flat_map(names_in).collect(),
        _ => Vec::new(),
    }
}

fn as_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(as_text).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

pub fn fill(value: &Value, lookup: Lookup) -> Result<Value> {
    Ok(match value {
        Value::String(text) => match pieces(text)[..] {
            [("", Some(name))] => lookup(name)?,
            ref several => {
                let filled = several.iter().map(|(text, name)| {
                    Ok(text.to_string()
                        + &name.map(lookup).transpose()?.as_ref().map(as_text).unwrap_or_default())
                });
                filled.collect::<Result<String>>()?.into()
            }
        },
        Value::Array(items) => {
            let spread =
                items.iter().map(|item| spread(item, lookup)).collect::<Result<Vec<_>>>()?;
            spread.concat().into()
        }
        Value::Object(table) => {
            let filled = table.iter().map(|(key, value)| Ok((key.clone(), fill(value, lookup)?)));
            Value::Object(filled.collect::<Result<_>>()?)
        }
        other => other.clone(),
    })
}

/// An item of a list, once for each item of the first list that it names.
fn spread(item: &Value, lookup: Lookup) -> Result<Vec<Value>> {
    let names = if item.is_string() { names_in(item) } else { Vec::new() };
    let list =
        names.into_iter().find_map(|name| Some((name, lookup(name).ok()?.as_array()?.clone())));
    let Some((name, list)) = list else { return Ok(vec![fill(item, lookup)?]) };
    list.iter().map(|each| fill(item, &with(name, each, lookup))).collect()
}

fn with<'a>(name: &'a str, value: &'a Value, others: Lookup<'a>) -> impl Fn(&str) -> Result<Value> {
    move |asked| if asked == name { Ok(value.clone()) } else { others(asked) }
}

/// The objects that `object` stands for.
pub fn expand(object: &Value, lookup: Lookup) -> Result<Vec<Value>> {
    let mut object = object.clone();
    let mut take = |key| {
        let annotations =
            object.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut);
        annotations.and_then(|it| it.remove(key)).map(|value| fill(&value, lookup)).transpose()
    };
    if take("kimg/if")?.is_some_and(|it| ["", "false", "0"].contains(&&*as_text(&it))) {
        return Ok(Vec::new());
    }
    let Some(list) = take("kimg/for-each")? else { return Ok(vec![fill(&object, lookup)?]) };
    let items = list.as_array().context("`kimg/for-each` needs a list")?;
    items.iter().map(|item| fill(&object, &with("item", item, lookup))).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn expanded(object: Value, values: Value) -> Vec<Value> {
        expand(&object, &|name| values.get(name).cloned().context("unknown")).unwrap()
    }

    #[test]
    fn values_keep_their_types_and_lists_spread() {
        let values = json!({ "n": 3, "l": ["a", "b"], "none": [], "no": false });
        let object = json!({ "a": "${kimg.n}", "b": "${kimg.l}/${X}", "c": ["-${kimg.l}${kimg.n}", "${kimg.none}"] });
        assert_eq!(
            expanded(object, values.clone()),
            [json!({ "a": 3, "b": "a,b/${X}", "c": ["-a3", "-b3"] })]
        );
        let count = |key: &str, name: &str| {
            let annotations = json!({ key: format!("${{kimg.{name}}}") });
            expanded(json!({ "metadata": { "annotations": annotations } }), values.clone()).len()
        };
        let counts = [
            count("kimg/if", "no"),
            count("kimg/if", "none"),
            count("kimg/if", "n"),
            count("kimg/for-each", "l"),
        ];
        assert_eq!(counts, [0, 0, 1, 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_users_text_stays_text(text in r#"(\$\{kimg\.[tx]\}|["\n:{}$a])*"#) {
            let object = json!({ "whole": "${kimg.t}", "list": ["<${kimg.t}>", "${kimg.l}"] });
            let expected = json!({ "whole": text, "list": [format!("<{text}>"), text] });
            prop_assert_eq!(expanded(object, json!({ "t": text, "l": [text] })), [expected]);
        }
    }
}
