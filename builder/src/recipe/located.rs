//! Values that remember which recipe they came from.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use toml::Spanned;

use super::builtin;
use crate::problem::{Document, Place, Problem};

/// One of the recipes that a recipe is made of.
#[derive(Clone)]
pub(super) struct Layer {
    pub document: Arc<Document>,
    pub file: LocalPath,
    /// Its position among them, from 1.
    pub rank: usize,
}

thread_local! {
    // Serde has no way to hand a context to derived code.
    static READING: RefCell<Option<Layer>> = const { RefCell::new(None) };
}

impl Layer {
    /// Runs `deserialize`, whose [`Located`] values and [`LocalPath`]s then refer to this layer.
    pub fn reading<T>(&self, deserialize: impl FnOnce() -> T) -> T {
        READING.set(Some(self.clone()));
        let value = deserialize();
        READING.take();
        value
    }

    fn current() -> Self {
        READING.with_borrow(Clone::clone).expect("recipes are read through Layer::reading")
    }
}

#[derive(Clone, Debug)]
pub struct Located<T> {
    pub value: T,
    pub place: Place,
    /// Later recipes rank higher, and packages 0.
    pub rank: usize,
}

impl<T> Located<T> {
    pub fn problem(&self, cause: impl Into<String>) -> Problem {
        Problem::new(cause).at(&self.place)
    }
}

impl<T> Deref for Located<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: JsonSchema> JsonSchema for Located<T> {
    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        T::json_schema(generator)
    }
}

impl<T: Serialize> Serialize for Located<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.value.serialize(serializer)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Located<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let spanned = Spanned::<T>::deserialize(deserializer)?;
        let Layer { document, rank, .. } = Layer::current();
        let place = Place { document, span: spanned.span() };
        Ok(Self { value: spanned.into_inner(), place, rank })
    }
}

/// A file or folder that a recipe names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, JsonSchema)]
#[schemars(with = "String")]
pub enum LocalPath {
    /// Absolute, or from the folder of the recipe being built.
    Disk(PathBuf),
    Builtin(String),
}

impl LocalPath {
    /// What `text` names, when written in the recipe being read.
    pub(super) fn written(text: &str) -> Self {
        Layer::current().file.sibling(text)
    }

    /// A name for it that does not depend on where the recipe is.
    pub fn file_name(&self) -> String {
        match self {
            Self::Disk(path) => path.file_name().unwrap_or(".".as_ref()).display().to_string(),
            Self::Builtin(_) => self.to_string(),
        }
    }

    fn sibling(&self, text: &str) -> Self {
        match (text.strip_prefix(builtin::PREFIX), self) {
            (Some(name), _) => Self::Builtin(name.to_owned()),
            (None, Self::Builtin(_)) => Self::Builtin(format!("recipes/{text}")),
            (None, Self::Disk(file)) => {
                let path = Path::new(".").join(file.with_file_name(text));
                let tidy: PathBuf = path.strip_prefix(".").unwrap_or(&path).components().collect();
                Self::Disk(if tidy.as_os_str().is_empty() { ".".into() } else { tidy })
            }
        }
    }
}

impl fmt::Display for LocalPath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Disk(path) => path.display().fmt(f),
            Self::Builtin(name) => write!(f, "{}{name}", builtin::PREFIX),
        }
    }
}

impl Serialize for LocalPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for LocalPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match String::deserialize(deserializer)?.as_str() {
            "" => Err(serde::de::Error::custom("the path is empty")),
            text => Ok(Self::written(text)),
        }
    }
}
