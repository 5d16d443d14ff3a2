//! `write_files`.

use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use serde::Serialize;

use super::{Hidden, Volume};
use crate::config::user_data::{MAX_UNPACKED, gunzip};
use crate::config::yaml::{Field, FromField, Word, from_base64};
use crate::layout::OVERLAID;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct File {
    pub path: NodePath,
    pub content: Hidden,
    pub mode: Option<u32>,
    /// `USER` or `USER:GROUP`.
    pub owner: Option<Word>,
    pub append: bool,
    /// Written after the mounts are made.
    pub defer: bool,
}

/// An absolute path below the root, with no `..` in it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct NodePath(String);

impl NodePath {
    pub fn new(text: &str) -> Option<Self> {
        let path: PathBuf = Path::new("/").join(text.trim()).components().collect();
        let is_plain =
            !text.contains('\0') && path.components().all(|it| it != Component::ParentDir);
        (is_plain && path.parent().is_some()).then(|| Self(path.to_string_lossy().into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_within(&self, folder: &str) -> bool {
        Path::new(&self.0).starts_with(folder)
    }
}

impl FromField for NodePath {
    fn from_field(field: &Field) -> Result<Self> {
        field.text_as("a path below /, with no `..`", Self::new)
    }
}

pub fn read(list: &Field, volumes: &[Volume]) -> Result<Vec<File>> {
    let writable = OVERLAID.into_iter().chain(["/var", "/run", "/tmp"]);
    let writable: Vec<_> = writable.chain(volumes.iter().map(|it| it.mount.as_str())).collect();
    let (mut files, mut total) = (Vec::new(), 0);
    for item in list.items() {
        let file: File = item.read()?;
        total += file.content.0.len();
        if total > MAX_UNPACKED {
            return Err(item.invalid("takes the files past 4 MiB: put large ones in the recipe"));
        }
        if writable.iter().any(|folder| file.path.is_within(folder)) {
            files.push(file);
        } else {
            item.refuse("its path is read-only: add it to the recipe as a `[[file]]`");
        }
    }
    Ok(files)
}

impl FromField for File {
    fn from_field(field: &Field) -> Result<Self> {
        Ok(Self {
            path: field.take("path")?,
            content: Hidden(content(field)?),
            mode: mode(&field.get("permissions"))?,
            owner: field.take("owner")?,
            append: field.is_on("append")?,
            defer: field.is_on("defer")?,
        })
    }
}

fn content(file: &Field) -> Result<Vec<u8>> {
    let field = file.get("content");
    let mut bytes = match field.binary()? {
        Some(bytes) => bytes,
        None => field.read::<Option<String>>()?.unwrap_or_default().into(),
    };
    let encoding = file.take::<Option<String>>("encoding")?.unwrap_or_default().to_lowercase();
    for layer in encoding.trim().rsplit('+') {
        bytes = match layer {
            "" | "text/plain" => bytes,
            "b64" | "base64" => {
                from_base64(&bytes).ok_or_else(|| field.invalid("is not base64"))?
            }
            "gz" | "gzip" => {
                gunzip(&bytes).map_err(|why| field.invalid(format!("is bad: {why}")))?
            }
            _ => return Err(file.get("encoding").invalid("must be b64, gzip or gzip+b64")),
        };
    }
    Ok(bytes)
}

/// Text is octal, and so is `0644` unquoted. A plain number is decimal, as JSON writers mean it.
fn mode(field: &Field) -> Result<Option<u32>> {
    let radix = if field.value.is_number() { 10 } else { 8 };
    let parse = |text: &str| {
        let mode = u32::from_str_radix(text.trim().trim_start_matches("0o"), radix).ok();
        // `644` and `755` as decimals set the sticky bit, which nobody means.
        mode.filter(|&mode| mode <= if radix == 10 { 0o777 } else { 0o7777 })
    };
    field
        .is_given()
        .then(|| field.text_as("an octal mode in quotes, as in '0644'", parse))
        .transpose()
}
