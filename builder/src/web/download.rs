//! Downloads one file, retrying and resuming, and hashes it on the way.

use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Result, anyhow};
use fs_err::File;
use indicatif::ProgressBar;
use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::{CONTENT_RANGE, ETAG, HeaderMap, IF_RANGE, LAST_MODIFIED, RANGE};

use super::{Failure, Refusal, header, retry};
use crate::digest::{Digest, Hasher};
use crate::progress;

const MAX_SIZE: u64 = 64 << 30;

/// What is known of a file beforehand.
#[derive(Clone, Copy)]
pub struct Expected<'a> {
    pub name: &'a str,
    /// With it, any splice is safe to try.
    pub sha256: Option<Digest>,
    pub max_size: Option<u64>,
}

struct Transfer<'a> {
    expected: Expected<'a>,
    file: File,
    hasher: Hasher,
    len: u64,
    furthest: u64,
    /// Whether the file came from more than one response.
    is_spliced: bool,
    /// The server's name for the version that `file` holds a part of.
    validator: Option<String>,
    bar: Option<ProgressBar>,
}

/// Completes the file at `path` from what `request` gets with the given headers, and returns its
/// hash. That may still be another than the expected one.
pub fn download(
    expected: Expected,
    path: &Path,
    request: impl Fn(HeaderMap) -> Result<Response, Failure>,
) -> Result<Digest> {
    let mut file = fs_err::OpenOptions::new().create(true).read(true).append(true).open(path)?;
    let mut hasher = Hasher::default();
    let len = io::copy(&mut file, &mut hasher)?;
    let (furthest, is_spliced, validator, bar) = (len, false, None, None);
    let mut transfer =
        Transfer { expected, file, hasher, len, furthest, is_spliced, validator, bar };
    let outcome = retry(expected.name, || transfer.complete(request(transfer.headers()?)?));
    if outcome.is_err() && transfer.len == 0 {
        fs_err::remove_file(path)?;
    }
    outcome
}

impl Transfer<'_> {
    fn headers(&self) -> Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        if self.len > 0 && (self.expected.sha256.is_some() || self.validator.is_some()) {
            headers.insert(RANGE, format!("bytes={}-", self.len).parse()?);
            if let Some(validator) = &self.validator {
                headers.insert(IF_RANGE, validator.parse()?);
            }
        }
        Ok(headers)
    }

    fn complete(&mut self, response: Response) -> Result<Digest, Failure> {
        self.line_up_with(&response)?;
        self.append(response)?;
        let found = self.hasher.clone().finish();
        if self.is_spliced && self.expected.sha256.is_some_and(|expected| expected != found) {
            self.restart()?;
            return Err(Failure::passing(anyhow!("its parts do not fit together")));
        }
        Ok(found)
    }

    /// Sees to it that the body of `response` continues the file.
    fn line_up_with(&mut self, response: &Response) -> Result<(), Failure> {
        let range = header(response, CONTENT_RANGE).unwrap_or_default();
        match response.status() {
            StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {}-", self.len)) => {
                self.is_spliced = true;
                Ok(())
            }
            StatusCode::OK => {
                let strong_tag = header(response, ETAG).filter(|tag| !tag.starts_with("W/"));
                self.validator = strong_tag.or(header(response, LAST_MODIFIED)).map(str::to_owned);
                Ok(self.restart()?)
            }
            status @ (StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE) => {
                self.restart()?;
                Err(Failure::passing(Refusal(status)))
            }
            _ => Err(Failure::of(response)),
        }
    }

    fn append(&mut self, mut response: Response) -> Result<(), Failure> {
        let Expected { name, max_size, .. } = self.expected;
        let max_size = max_size.unwrap_or(MAX_SIZE);
        let announced = self.len.saturating_add(response.content_length().unwrap_or(0));
        let bar = self.bar.get_or_insert_with(|| progress::bar(format!("fetching {name}"), 0));
        let bar = bar.clone();
        bar.set_length(announced);
        let mut buffer = vec![0; 256 << 10];
        while self.len.max(announced) <= max_size {
            bar.set_position(self.len);
            let bytes = match response.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Ok(count) => &buffer[..count],
                Err(error) if self.len <= self.furthest => return Err(Failure::passing(error)),
                Err(error) => {
                    self.furthest = self.len;
                    return Err(Failure::Interrupted(error.into()));
                }
            };
            self.file.write_all(bytes)?;
            self.hasher.update(bytes);
            self.len += bytes.len() as u64;
        }
        self.restart()?;
        Err(anyhow!("the server sends more than the {max_size} bytes that it may").into())
    }

    fn restart(&mut self) -> io::Result<()> {
        (self.hasher, self.len, self.is_spliced) = (Hasher::default(), 0, false);
        self.file.set_len(0)
    }
}
