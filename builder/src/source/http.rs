//! Downloads one URL, retrying and resuming.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, anyhow};
use fs_err::File;
use indicatif::ProgressBar;
use reqwest::StatusCode;
use reqwest::blocking::{Client, Response};
use reqwest::header::{self, HeaderName};

use crate::progress;
use crate::recipe::WebUrl;

/// Failures in a row, with no byte gained, before giving up.
const ATTEMPTS: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const STALL: Duration = Duration::from_secs(30);

static CLIENT: LazyLock<reqwest::Result<Client>> = LazyLock::new(|| {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange; hashes guard downloads")]
    let _already_installed = rustls::crypto::ring::default_provider().install_default();
    Client::builder().user_agent(concat!("kimg/", env!("CARGO_PKG_VERSION"))).timeout(STALL).build()
});

enum Failure {
    Passing { error: anyhow::Error, pause: Option<Duration> },
    Final(anyhow::Error),
}

impl Failure {
    fn passing(error: impl Into<anyhow::Error>) -> Self {
        Self::Passing { error: error.into(), pause: None }
    }

    fn fatal(error: impl Into<anyhow::Error>) -> Self {
        Self::Final(error.into())
    }
}

struct Transfer<'a> {
    url: &'a WebUrl,
    file: File,
    len: u64,
    /// Whether the caller will check the hash, which makes any splice safe to try.
    is_pinned: bool,
    /// The server's name for the version that `file` holds a part of.
    validator: Option<String>,
    bar: ProgressBar,
}

/// Completes the file at `path`. Unless `is_pinned`, what it already holds is not trusted.
pub fn download(url: &WebUrl, path: &Path, is_pinned: bool) -> Result<()> {
    let file = fs_err::OpenOptions::new().create(true).append(true).open(path)?;
    let (len, bar) = (file.metadata()?.len(), progress::bar(format!("fetching {url}"), 0));
    let mut transfer = Transfer { url, file, len, is_pinned, validator: None, bar };
    let (mut failures, mut furthest) = (0, len);
    loop {
        let (error, pause) = match transfer.attempt() {
            Ok(()) => return Ok(()),
            Err(Failure::Final(error)) => return Err(error),
            Err(Failure::Passing { error, pause }) => (error, pause),
        };
        failures = if transfer.len > furthest { 1 } else { failures + 1 };
        furthest = furthest.max(transfer.len);
        if failures == ATTEMPTS {
            return Err(error);
        }
        progress::note(format_args!("retrying {url}: {}", error.root_cause()));
        std::thread::sleep(pause.unwrap_or(FIRST_PAUSE * (1 << (failures - 1))).min(LONGEST_PAUSE));
    }
}

impl Transfer<'_> {
    fn attempt(&mut self) -> Result<(), Failure> {
        let mut response = self.request()?;
        self.bar.set_length(self.len + response.content_length().unwrap_or(0));
        let mut buffer = vec![0; 256 << 10];
        loop {
            self.bar.set_position(self.len);
            match response.read(&mut buffer).map_err(Failure::passing)? {
                0 => return Ok(()),
                count => {
                    self.file.write_all(&buffer[..count]).map_err(Failure::fatal)?;
                    self.len += count as u64;
                }
            }
        }
    }

    /// A response whose body continues the file.
    fn request(&mut self) -> Result<Response, Failure> {
        let client = CLIENT.as_ref().map_err(Failure::fatal)?;
        let mut request = client.get(self.url.as_str());
        if self.len > 0 && (self.is_pinned || self.validator.is_some()) {
            request = request.header(header::RANGE, format!("bytes={}-", self.len));
            if let Some(validator) = &self.validator {
                request = request.header(header::IF_RANGE, validator);
            }
        }
        let response = request.send().map_err(|error| Failure::passing(error.without_url()))?;
        let field = |name: HeaderName| response.headers().get(name)?.to_str().ok();
        let range = field(header::CONTENT_RANGE).unwrap_or_default();
        let status = response.status();
        let refusal = || anyhow!("the server answered {status}");
        match status {
            StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {}-", self.len)) => {}
            StatusCode::OK => {
                let strong_tag = field(header::ETAG).filter(|tag| !tag.starts_with("W/"));
                self.validator = strong_tag.or(field(header::LAST_MODIFIED)).map(str::to_owned);
                self.restart()?;
            }
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {
                self.restart()?;
                return Err(Failure::passing(refusal()));
            }
            _ if status.is_server_error() || matches!(status.as_u16(), 408 | 429) => {
                let seconds = field(header::RETRY_AFTER).and_then(|text| text.parse().ok());
                let pause = seconds.map(Duration::from_secs);
                return Err(Failure::Passing { error: refusal(), pause });
            }
            _ => return Err(Failure::Final(refusal())),
        }
        Ok(response)
    }

    fn restart(&mut self) -> Result<(), Failure> {
        self.len = 0;
        self.file.set_len(0).map_err(Failure::fatal)
    }
}
