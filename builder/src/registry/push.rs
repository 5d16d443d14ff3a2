//! Writes to a repository, sending only what its registry lacks.

use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::StatusCode;
use reqwest::blocking::{Body, Response};
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use url::Url;

use super::{Remote, scope};
use crate::digest::Digest;
use crate::web::{self, Failure};
use crate::{oci, progress};

/// An upload has no clock but one for the whole of it: this, and its size at the slowest rate.
const UPLOAD_GRACE: Duration = Duration::from_secs(120);
const SLOWEST_BYTES_PER_SECOND: u64 = 8 << 10;

/// A stretch of a file.
pub struct Blob {
    pub digest: Digest,
    pub file: PathBuf,
    pub offset: u64,
    pub size: u64,
}

/// How a blob got into the repository.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Present,
    Mounted,
    Uploaded,
}

impl Remote {
    /// `from` is another repository of this registry that may have the blob.
    pub fn push_blob(&self, blob: &Blob, from: Option<&str>) -> Result<Delivery> {
        let digest = blob.digest.prefixed();
        web::retry(&digest, || {
            if self.has(&digest)? {
                return Ok(Delivery::Present);
            }
            // Mounting is a short cut, which the user may lack the right to take.
            let mount =
                from.filter(|from| *from != self.path).map(|it| self.begin(&digest, Some(it)));
            let response = match mount {
                Some(Ok(response)) if response.status().is_success() => response,
                _ => self.begin(&digest, None)?,
            };
            match response.status() {
                StatusCode::CREATED => Ok(Delivery::Mounted),
                StatusCode::ACCEPTED => {
                    let url = web::location(&response).context("it names no place to upload to")?;
                    self.upload(url, blob).map(|()| Delivery::Uploaded)
                }
                _ => Err(Failure::of(&response)),
            }
        })
    }

    pub fn push_manifest(&self, tag: &str, manifest: &[u8]) -> Result<()> {
        web::retry(&format!("{}:{tag}", self.path), || {
            succeeded(self.registry.send(&[self.push_scope()], |client, root| {
                let request = client.put(self.url(root, &format!("manifests/{tag}")));
                Ok(request.header(CONTENT_TYPE, oci::MANIFEST).body(manifest.to_vec()))
            })?)
        })
    }

    fn push_scope(&self) -> String {
        self.scope("pull,push")
    }

    fn has(&self, digest: &str) -> Result<bool, Failure> {
        let response = self.registry.send(&[self.push_scope()], |client, root| {
            Ok(client.head(self.url(root, &format!("blobs/{digest}"))))
        })?;
        match response.status() {
            StatusCode::NOT_FOUND => Ok(false),
            _ => succeeded(response).map(|()| true),
        }
    }

    fn begin(&self, digest: &str, from: Option<&str>) -> Result<Response, Failure> {
        let scopes = [self.push_scope()].into_iter().chain(from.map(|from| scope(from, "pull")));
        let query = from.map(|from| format!("?mount={digest}&from={from}")).unwrap_or_default();
        self.registry.send(&Vec::from_iter(scopes), |client, root| {
            let request = client.post(self.url(root, &format!("blobs/uploads/{query}")));
            Ok(request.header(CONTENT_LENGTH, 0))
        })
    }

    fn upload(&self, mut url: Url, blob: &Blob) -> Result<(), Failure> {
        url.query_pairs_mut().append_pair("digest", &blob.digest.prefixed());
        let bar = progress::bar(format!("uploading {}", blob.digest.short()), blob.size);
        succeeded(self.registry.send(&[self.push_scope()], |client, _| {
            let mut file = fs_err::File::open(&blob.file)?;
            file.seek(SeekFrom::Start(blob.offset))?;
            bar.reset();
            Ok(client
                .put(url.clone())
                .header(CONTENT_TYPE, "application/octet-stream")
                .timeout(UPLOAD_GRACE + Duration::from_secs(blob.size / SLOWEST_BYTES_PER_SECOND))
                .body(Body::sized(bar.wrap_read(file.take(blob.size)), blob.size)))
        })?)
    }
}

fn succeeded(response: Response) -> Result<(), Failure> {
    if response.status().is_success() { Ok(()) } else { Err(Failure::of(&response)) }
}
