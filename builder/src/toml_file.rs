//! Reads the TOML files that users write.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use toml::de::DeTable;

use crate::problem::{Document, Place, Problem, suggestion};

const MAX_BYTES: u64 = 4 << 20;

pub fn read(path: &Path) -> Result<Arc<Document>> {
    let name = path.display().to_string();
    let mut bytes = Vec::new();
    fs_err::File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        bail!(
            Problem::new(format!("{name} is over 4 MiB")).hint("check that it is the file meant")
        );
    }
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text
        .with_context(|| Problem::new(format!("{name} is not UTF-8")).hint("save it as UTF-8"))?;
    // TOML keeps a file's line ends inside multi-line strings, which would carry them into images.
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    Ok(Arc::new(Document { name, text }))
}

/// The file that goes with the one at `path`. `a.prod` and `a.dev` must not share one.
pub fn companion(path: &Path, extension: &str) -> PathBuf {
    match path.extension().is_some_and(|it| it.eq_ignore_ascii_case("toml")) {
        true => path.with_extension(extension),
        false => path.with_added_extension(extension),
    }
}

pub fn parse<T: DeserializeOwned>(document: &Arc<Document>) -> Result<T, Problem> {
    toml::from_str(&document.text).map_err(|error| explain(document, &error))
}

/// Whether a key at the top starts so, whatever else is wrong with the file.
pub fn has_key(document: &Document, start: &str) -> bool {
    let (table, _errors) = DeTable::parse_recoverable(&document.text);
    table.get_ref().keys().any(|key| key.get_ref().to_lowercase().starts_with(start))
}

pub fn explain(document: &Arc<Document>, error: &toml::de::Error) -> Problem {
    let place = Place { document: document.clone(), span: error.span().unwrap_or_default() };
    let message = error.message().replace(" field `", " key `").replace(" variant `", " value `");
    let (cause, hint) = match message.split_once(", expected ") {
        Some((cause, expected)) if cause.starts_with("unknown ") => {
            let word = quoted(cause).next().unwrap_or_default();
            (cause, suggestion(word, quoted(expected), &format!("use {expected}")))
        }
        _ => (message.as_str(), syntax_hint(&document.text, place.span.start)),
    };
    Problem::new(cause).at(&place).hint(hint)
}

/// Word processors and web pages leave characters that look like TOML's own.
fn syntax_hint(text: &str, at: usize) -> String {
    let start = text[..at].rfind('\n').map_or(0, |end| end + 1);
    let line = text[start..].split('\n').next().unwrap_or_default();
    let is_lookalike =
        |c: &char| matches!(c, '\r' | '\u{a0}' | '\u{2000}'..='\u{206f}' | '\u{ff00}'..='\u{ff5e}');
    match line.chars().find(is_lookalike) {
        Some('\r') => "save the file with Unix or Windows line ends".to_owned(),
        Some(odd) => format!("retype that line: `{odd}` is U+{:04X}, not ASCII", u32::from(odd)),
        None => "correct that line, then run the command again".to_owned(),
    }
}

fn quoted(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}
