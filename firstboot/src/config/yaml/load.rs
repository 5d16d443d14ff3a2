//! YAML text to values, as cloud-init's parser takes it, and from a value back to its line.

use std::fmt;

use anyhow::{Result, anyhow};
use serde::de::{self, DeserializeSeed, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor};
use serde_json::{Map, Value, json};

use crate::config::redact;
use crate::yaml_bounds;

/// The parser drops the tag `!!binary` but reports a local one, so this stands in for it. It is
/// also the only key of the table that such a value becomes.
pub const BINARY: &str = "!kimg-binary";

const MAX_MEMORY: usize = 32 << 20;

pub fn value(text: &str) -> Result<Value> {
    let loaded = yaml_bounds::check(text, MAX_MEMORY).and_then(|()| Ok(load(text, None)?));
    loaded.map_err(|error| {
        anyhow!("{}{}", redact(&error.to_string()), unseen(text).unwrap_or_default())
    })
}

/// What an editor does not show, and the parser does not name.
fn unseen(text: &str) -> Option<String> {
    let (flaw, number) = text.lines().zip(1..).find_map(|(line, number)| match line {
        _ if line.contains('\u{a0}') => Some(("a non-breaking space", number)),
        _ if line.trim_start_matches(' ').starts_with('\t') => Some(("a tab", number)),
        _ => None,
    })?;
    Some(format!("; line {number} has {flaw}, where YAML needs plain spaces"))
}

/// The parser tells places only in errors, so this provokes one at `path`.
pub fn line_of(text: &str, path: &[String]) -> Option<usize> {
    Some(load(text, Some(path)).err()?.location()?.line())
}

fn load(text: &str, stop_at: Option<&[String]>) -> Result<Value, yaml_serde::Error> {
    let text = text.replace("!!binary", BINARY);
    Loader { stop_at }.deserialize(yaml_serde::Deserializer::from_str(&text))
}

#[derive(Clone, Copy)]
struct Loader<'a> {
    stop_at: Option<&'a [String]>,
}

impl Loader<'_> {
    fn below(self, key: &str) -> Self {
        let next = self.stop_at.and_then(<[_]>::split_first);
        Self { stop_at: next.filter(|(first, _)| *first == key).map(|(_, rest)| rest) }
    }
}

struct Stop;

impl Visitor<'_> for Stop {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("nothing")
    }
}

impl<'de> DeserializeSeed<'de> for Loader<'_> {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        match self.stop_at {
            Some([]) => deserializer.deserialize_any(Stop),
            _ => deserializer.deserialize_any(self),
        }
    }
}

macro_rules! visit_scalars {
    ($($method:ident($kind:ty)),*) => {$(
        fn $method<E>(self, value: $kind) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Loader<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value that fits in 64 bits, or one in quotes")
    }

    visit_scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_u128<E>(self, number: u128) -> Result<Value, E> {
        Ok(number.to_string().into())
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(text.replace(BINARY, "!!binary").into())
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = source.next_element_seed(self.below(&items.len().to_string()))? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let mut table = Map::new();
        while let Some(key) = source.next_key::<String>()? {
            let value = source.next_value_seed(self.below(&key))?;
            table.insert(key, value);
        }
        let inherited = match table.remove("<<") {
            Some(Value::Array(tables)) => tables,
            other => other.into_iter().collect(),
        };
        for (key, value) in inherited.iter().filter_map(Value::as_object).flatten() {
            table.entry(key).or_insert_with(|| value.clone());
        }
        Ok(table.into())
    }

    fn visit_enum<A: EnumAccess<'de>>(self, source: A) -> Result<Value, A::Error> {
        let (tag, content) = source.variant::<String>()?;
        if tag != BINARY[1..] {
            return Err(de::Error::custom("text that starts with `!` must be in quotes"));
        }
        Ok(json!({ BINARY: content.newtype_variant::<String>()? }))
    }
}
