//! Path patterns. One that matches a folder matches all that it holds.

use anyhow::{Context, Result, ensure};
use globset::{Glob, GlobBuilder, GlobSet};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Located;
use crate::path::MERGED;
use crate::problem::Problem;

/// A glob; with a leading `!`, an exception to the ones before it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern {
    text: String,
    globs: [Glob; 2],
}

impl TryFrom<String> for Pattern {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let path = text
            .trim()
            .trim_start_matches('!')
            .trim_start()
            .trim_start_matches("./")
            .trim_matches('/');
        ensure!(!path.is_empty(), "{text:?} names no path");
        let glob = |glob: String| GlobBuilder::new(&glob).literal_separator(true).build();
        let globs = [glob(format!("/{path}"))?, glob(format!("/{path}/**"))?];
        Ok(Self { text: text.trim().to_owned(), globs })
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.text
    }
}

impl Pattern {
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn is_exception(&self) -> bool {
        self.text.starts_with('!')
    }
}

pub struct Patterns<'a> {
    patterns: &'a [Located<Pattern>],
    globs: GlobSet,
}

impl<'a> Patterns<'a> {
    pub fn new(patterns: &'a [Located<Pattern>]) -> Result<Self> {
        let globs = GlobSet::new(patterns.iter().flat_map(|pattern| &pattern.globs));
        let globs = globs.ok().with_context(|| {
            let problem = Problem::new("the patterns are too many, or too long");
            problem.at(patterns.last().map(|it| &it.place)).hint("match whole folders instead")
        })?;
        Ok(Self { patterns, globs })
    }

    pub fn matches(&self, path: &str) -> bool {
        self.last_match([path]).is_some_and(|pattern| !pattern.is_exception())
    }

    /// Whether a recipe of `rank` or later removes `path`. `/usr/lib/x` also answers to `/lib/x`,
    /// and so on for the other folders that Debian has merged.
    pub fn remove(&self, path: &str, rank: usize) -> bool {
        let is_merged = |short: &&str| MERGED.iter().any(|it| short.split('/').nth(1) == Some(it));
        let short = path.strip_prefix("/usr").filter(is_merged);
        let last = self.last_match([path].into_iter().chain(short));
        last.is_some_and(|pattern| pattern.rank >= rank && !pattern.is_exception())
    }

    fn last_match<'p>(
        &self,
        paths: impl IntoIterator<Item = &'p str>,
    ) -> Option<&Located<Pattern>> {
        let last = paths.into_iter().flat_map(|path| self.globs.matches(path)).max()?;
        Some(&self.patterns[last / 2])
    }
}
