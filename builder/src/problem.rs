//! Errors that give the place, the cause and the next step.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

/// A file that a user wrote, kept so that errors can quote it.
#[derive(Debug)]
pub struct Document {
    pub name: String,
    pub text: String,
}

#[derive(Clone, Debug)]
pub struct Place {
    pub document: Arc<Document>,
    pub span: Range<usize>,
}

impl PartialEq for Place {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.document, &other.document) && self.span == other.span
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let line = self.document.text[..self.span.start].matches('\n').count() + 1;
        write!(f, "{}:{line}", self.document.name)
    }
}

/// An error for the user to act on. It may sit anywhere in an [`anyhow::Error`], also as context.
#[derive(Debug, Default)]
pub struct Problem {
    cause: String,
    places: Vec<Place>,
    hint: Option<String>,
}

impl Problem {
    pub fn new(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), ..Self::default() }
    }

    pub fn at<'a>(mut self, place: impl Into<Option<&'a Place>>) -> Self {
        self.places.extend(place.into().cloned());
        self
    }

    /// Points at `place`, unless it already points somewhere.
    pub fn default_place(&mut self, place: Option<&Place>) {
        if self.places.is_empty() {
            self.places.extend(place.cloned());
        }
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    /// Makes this the context of `error`, whose own hint is the more exact if it has one.
    pub fn around(mut self, error: anyhow::Error) -> anyhow::Error {
        self.hint = error.downcast_ref().and_then(|inner: &Self| inner.hint.clone()).or(self.hint);
        error.context(self)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl std::error::Error for Problem {}

/// The text that ends a failed command.
pub fn render(error: &anyhow::Error) -> String {
    let problem = error.downcast_ref::<Problem>();
    let title = format!("{error:#}");
    let snippets = problem.iter().flat_map(|problem| &problem.places).map(|place| {
        Snippet::source(&place.document.text)
            .path(&place.document.name)
            .annotation(AnnotationKind::Primary.span(place.span.clone()))
    });
    let report = [Level::ERROR.secondary_title(&title).elements(snippets)];
    let text = without_credentials(&Renderer::plain().render(&report));
    match hint(error, problem.and_then(|problem| problem.hint.as_deref())) {
        Some(hint) => format!("{text}\nhint: {hint}"),
        None => text,
    }
}

/// With as many stars in the place of each URL's login and query, which may be a token.
pub fn without_credentials(text: &str) -> String {
    let stars = |hidden: &str| "*".repeat(hidden.chars().count());
    let hide = |rest: &str| {
        let end = rest.find(|c: char| c.is_whitespace() || "\"'`)".contains(c));
        let (url, after) = rest.split_at(end.unwrap_or(rest.len()));
        let (url, query) = url.split_at(url.find('?').map_or(url.len(), |at| at + 1));
        let authority = url.split('/').next().unwrap_or_default();
        let (login, url) = url.split_at(authority.rfind('@').unwrap_or(0));
        [&stars(login), url, &stars(query), after].concat()
    };
    let mut pieces = text.split("://");
    let first = pieces.next().map(str::to_owned);
    Vec::from_iter(first.into_iter().chain(pieces.map(hide))).join("://")
}

/// A full disk trumps whatever the failed work would have advised.
fn hint<'a>(error: &anyhow::Error, own: Option<&'a str>) -> Option<&'a str> {
    use std::io::ErrorKind::*;
    let io_error = error.chain().find_map(|cause| cause.downcast_ref::<std::io::Error>());
    match io_error.map(std::io::Error::kind) {
        Some(StorageFull | QuotaExceeded) => {
            Some("free some space (`kimg store gc` may help), then run the command again")
        }
        Some(PermissionDenied | ReadOnlyFilesystem) => {
            Some("check that this user may use that path")
        }
        Some(NotFound) => own.or(Some("check the path")),
        _ => own,
    }
}

/// A hint that names the candidate which `word` is most likely a typo of, or else `otherwise`.
pub fn suggestion<'a>(
    word: &str,
    candidates: impl IntoIterator<Item = &'a str>,
    otherwise: &str,
) -> String {
    nearest(word, candidates).map_or(otherwise.into(), |likely| format!("did you mean `{likely}`?"))
}

pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.trim().to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, &candidate.to_lowercase()), candidate))
        .filter(|(likeness, _)| *likeness > 0.7)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}
