//! Reads cloud-init's loosely typed YAML and JSON.
//!
//! An error gives the line and the keys that lead to a value, but never the value, which may be a
//! secret. A key that no reader asked for is refused by name, so nothing is dropped in silence.

mod load;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::IpAddr;

use anyhow::{Context, Error, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;
use serde::Serialize;
use serde_json::Value;

use super::refusal::Refusal;
use super::{DnsName, redact};

const CURLY_QUOTES: [char; 4] = ['“', '”', '„', '‘'];

pub struct Document {
    /// Empty for a value that was never a file.
    text: String,
    pub value: Value,
    asked: RefCell<BTreeSet<Vec<String>>>,
    refused: RefCell<Vec<Refusal>>,
}

impl Document {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = text_of(bytes)?;
        Ok(Self { text: text.into(), ..Self::of(load::value(text)?) })
    }

    pub fn of(value: Value) -> Self {
        Self { text: String::new(), value, asked: RefCell::default(), refused: RefCell::default() }
    }

    pub fn root(&self) -> Field<'_> {
        Field { document: self, path: Vec::new(), value: &self.value }
    }

    /// What its readers refused, or never asked for.
    pub fn refusals(&self) -> Result<Vec<Refusal>> {
        self.root().refuse_unasked()?;
        Ok(self.refused.take())
    }
}

pub fn text_of(bytes: &[u8]) -> Result<&str> {
    let text = str::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'))
        .context("it is not UTF-8 text: save it as UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}'))
}

/// Decodes base64 that may be wrapped or indented.
pub fn from_base64(text: &[u8]) -> Option<Vec<u8>> {
    let mut text = text.to_vec();
    text.retain(|byte| !byte.is_ascii_whitespace());
    BASE64_STANDARD.decode(text).ok()
}

/// Finds a key as cloud-init does, to which `-` and `_` are mostly one.
pub fn member<'a>(table: &'a Value, key: &str) -> Option<(&'a String, &'a Value)> {
    let key = key.replace('-', "_");
    table.as_object()?.iter().find(|(name, _)| name.replace('-', "_") == key)
}

/// A place in a document. One that the document lacks holds null.
#[derive(Clone)]
pub struct Field<'a> {
    document: &'a Document,
    path: Vec<String>,
    pub value: &'a Value,
}

impl<'a> Field<'a> {
    pub fn get(&self, key: &str) -> Self {
        let field = match member(self.value, key) {
            Some((name, value)) => self.child(name, value),
            None => self.child(key, &Value::Null),
        };
        self.document.asked.borrow_mut().insert(field.path.clone());
        field
    }

    /// The first of several names for one thing that is there.
    pub fn any(&self, keys: &[&str]) -> Self {
        let found = keys.iter().map(|key| self.get(key)).find(Self::is_given);
        found.unwrap_or_else(|| self.get(keys[0]))
    }

    /// Takes keys that need no action for understood.
    pub fn accept(&self, keys: &[&str]) {
        keys.iter().for_each(|key| drop(self.get(key)));
    }

    pub fn is_given(&self) -> bool {
        !self.value.is_null()
    }

    pub fn read<T: FromField>(&self) -> Result<T> {
        T::from_field(self)
    }

    /// Cheaper than an error, whose line takes another pass over the document.
    pub fn read_if_it_is<T: FromField>(&self) -> Option<T> {
        Document::of(self.value.clone()).root().read().ok()
    }

    pub fn take<T: FromField>(&self, key: &str) -> Result<T> {
        self.get(key).read()
    }

    pub fn is_on(&self, key: &str) -> Result<bool> {
        Ok(self.take::<Option<bool>>(key)? == Some(true))
    }

    pub fn is_off(&self, key: &str) -> Result<bool> {
        Ok(self.take::<Option<bool>>(key)? == Some(false))
    }

    /// A list's items. Anything else stands for a list of itself alone.
    pub fn items(&self) -> Vec<Self> {
        match self.value {
            Value::Null => Vec::new(),
            Value::Array(items) => {
                items.iter().enumerate().map(|(index, item)| self.child(index, item)).collect()
            }
            _ => vec![self.clone()],
        }
    }

    /// A table whose keys are the user's own.
    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>> {
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Object(table) => {
                Ok(table.iter().map(|(key, value)| (&**key, self.child(key, value))).collect())
            }
            _ => Err(self.invalid("must be a table of `key: value` lines")),
        }
    }

    /// The bytes of a `!!binary` value.
    pub fn binary(&self) -> Result<Option<Vec<u8>>> {
        let Some(text) = self.value[load::BINARY].as_str() else { return Ok(None) };
        from_base64(text.as_bytes()).map(Some).ok_or_else(|| self.invalid("is not base64"))
    }

    /// Text that `parse` accepts. Otherwise the error says that it must be `what`.
    pub fn text_as<T>(&self, what: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        let parsed = match self.value {
            Value::Null => return Err(self.invalid(format!("is missing: give {what}"))),
            Value::String(text) if text.starts_with(CURLY_QUOTES) && !text.contains('\n') => {
                return Err(self.invalid("is in curly quotes: retype them as straight ones"));
            }
            Value::String(text) => parse(text),
            Value::Bool(_) | Value::Number(_) => parse(&self.value.to_string()),
            Value::Array(_) | Value::Object(_) => None,
        };
        parsed.ok_or_else(|| self.invalid(format!("must be {what}")))
    }

    pub fn invalid(&self, cause: impl Display) -> Error {
        let mut places = (0..=self.path.len()).rev().map(|depth| &self.path[..depth]);
        let line = places.find_map(|path| load::line_of(&self.document.text, path));
        let line = line.filter(|_| !self.document.text.is_empty());
        anyhow!("{}{} {cause}", line.map_or(String::new(), |n| format!("line {n}: ")), self.name())
    }

    pub fn refuse(&self, instead: &'static str) {
        self.document.refused.borrow_mut().push(Refusal { what: self.name(), instead });
    }

    fn name(&self) -> String {
        if self.path.is_empty() {
            return "the document".into();
        }
        let shown = self.path.iter().map(|key| redact(&format!("`{key}`")).replace('`', ""));
        format!("`{}`", Vec::from_iter(shown).join("."))
    }

    fn child(&self, key: impl ToString, value: &'a Value) -> Self {
        let path = self.path.iter().cloned().chain([key.to_string()]).collect();
        Self { document: self.document, path, value }
    }

    fn refuse_unasked(&self) -> Result<()> {
        let asked = self.document.asked.borrow();
        let next = asked.range(self.path.clone()..).find(|path| **path != self.path);
        let has_known_keys = next.is_some_and(|path| path[..path.len() - 1] == self.path);
        if self.value.is_array() && !has_known_keys {
            return self.items().iter().try_for_each(Self::refuse_unasked);
        }
        if self.value.is_object() || has_known_keys {
            for (key, field) in self.entries()? {
                if has_known_keys && !asked.contains(&field.path) {
                    field.refuse(Refusal::instead_of(key));
                } else {
                    field.refuse_unasked()?;
                }
            }
        }
        Ok(())
    }
}

pub trait FromField: Sized {
    fn from_field(field: &Field) -> Result<Self>;
}

impl<T: FromField> FromField for Option<T> {
    fn from_field(field: &Field) -> Result<Self> {
        field.is_given().then(|| field.read()).transpose()
    }
}

impl<T: FromField> FromField for Vec<T> {
    fn from_field(field: &Field) -> Result<Self> {
        field.items().iter().map(Field::read).collect()
    }
}

impl FromField for String {
    fn from_field(field: &Field) -> Result<Self> {
        field.text_as("text; quote it if it holds `: `", |text| Some(text.into()))
    }
}

impl FromField for bool {
    fn from_field(field: &Field) -> Result<Self> {
        field.text_as("true or false", |text| match &*text.trim().to_lowercase() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        })
    }
}

macro_rules! parsed_from_text {
    ($($name:ty: $what:literal),*) => {$(
        impl FromField for $name {
            fn from_field(field: &Field) -> Result<Self> {
                field.text_as($what, |text| text.trim().parse().ok())
            }
        }
    )*};
}
parsed_from_text!(
    u32: "a whole number",
    IpAddr: "an IP address",
    IpNet: "an address and a prefix length, as in 192.0.2.5/24",
    DnsName: "a DNS name: letters, digits and hyphens, with dots between"
);

/// Defines text that can stand in a config file or a command line and mean nothing but itself.
macro_rules! checked_text {
    ($(#[$doc:meta])* $name:ident, $what:literal, $is_valid:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
        pub struct $name(String);

        impl $name {
            pub fn new(text: &str) -> Option<Self> {
                let (text, is_valid): (_, fn(&str) -> bool) = (text.trim(), $is_valid);
                is_valid(text).then(|| Self(text.into()))
            }
        }

        impl FromField for $name {
            fn from_field(field: &Field) -> Result<Self> {
                field.text_as($what, Self::new)
            }
        }

        impl std::ops::Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

checked_text!(Line, "one line of text, with no non-breaking space", |text| {
    !text.contains(|c: char| c.is_control() || c == '\u{a0}')
});
checked_text!(Word, "one word, with no quote, `%` or backslash", |text| {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic() && !"\"'%\\".contains(c))
});
checked_text!(
    /// Of a user, a group or an interface, and so also fit to name a file.
    Name,
    "a name of letters, digits and `._-`",
    |text| {
        text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    }
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_has_the_line_and_the_keys_but_not_the_value() {
        let document =
            Document::parse(b"a:\n  - n: 1\n  - m: 2\n    n: hunter2\n  - m: 3").unwrap();
        let errors = document
            .root()
            .get("a")
            .items()
            .into_iter()
            .filter_map(|item| item.take::<u32>("n").err().map(|error| error.to_string()));
        let expected = [
            "line 4: `a.1.n` must be a whole number",
            "line 5: `a.2.n` is missing: give a whole number",
        ];
        assert_eq!(errors.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn keys_that_nobody_asked_for_are_refused() {
        let document = Document::parse(b"a-b: [{c: 1, d: 2}]\ne: {f: 3}\ng: 4").unwrap();
        document.root().get("a_b").items()[0].get("c");
        document.root().get("e");
        let refused = document.refusals().unwrap().into_iter().map(|refusal| refusal.what);
        assert_eq!(refused.collect::<Vec<_>>(), ["`a-b.0.d`", "`g`"]);

        document.root().get("g").get("h");
        assert!(
            document.refusals().unwrap_err().to_string().contains("line 3: `g` must be a table")
        );
    }

    #[test]
    fn merge_keys_binary_and_repeated_keys_read_as_in_python() {
        let text =
            b"a: 0\na: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}\nc: !!binary aGk=\nd: a !!binary b";
        let document = Document::parse(text).unwrap();
        assert_eq!(document.value["b"], serde_json::json!({ "x": 1, "y": 3 }));
        assert_eq!(document.root().get("c").binary().unwrap().unwrap(), b"hi");
        assert_eq!(document.value["d"], "a !!binary b");
    }
}
