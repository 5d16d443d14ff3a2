//! Reads from a repository.

use std::io::Read;

use anyhow::{Result, anyhow};
use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::{ACCEPT, HeaderMap, HeaderName};

use super::Remote;
use crate::digest::Digest;
use crate::oci::{self, Kind, MAX_DOCUMENT};
use crate::web::{self, Failure};

const MANIFEST_TYPES: [&str; 4] = [
    oci::INDEX,
    oci::MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];
const CONTENT_DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");

impl Remote {
    /// One request for what has the tag or digest `name`.
    pub fn get(&self, kind: Kind, name: &str, headers: HeaderMap) -> Result<Response, Failure> {
        self.registry.send(&[self.scope("pull")], |client, root| {
            let get = |shelf| client.get(self.url(root, &format!("{shelf}/{name}")));
            let request = match kind {
                Kind::Manifest => get("manifests").header(ACCEPT, MANIFEST_TYPES.join(", ")),
                Kind::Blob => get("blobs"),
            };
            Ok(request.headers(headers.clone()))
        })
    }

    /// The manifest or index that has `tag` now.
    pub fn tagged(&self, tag: &str) -> Result<Vec<u8>> {
        web::retry(&format!("{}:{tag}", self.path), || {
            let response = self.get(Kind::Manifest, tag, HeaderMap::new())?;
            if response.status() != StatusCode::OK {
                return Err(Failure::of(&response));
            }
            let stated = web::header(&response, CONTENT_DIGEST).and_then(|it| it.parse().ok());
            let mut bytes = Vec::new();
            response.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes).map_err(Failure::passing)?;
            if bytes.len() as u64 > MAX_DOCUMENT {
                return Err(anyhow!("its manifest is over 4 MiB").into());
            }
            if stated.is_some_and(|stated: Digest| stated != Digest::of(&bytes)) {
                return Err(anyhow!("its manifest has another digest than the server says").into());
            }
            Ok(bytes)
        })
    }
}
