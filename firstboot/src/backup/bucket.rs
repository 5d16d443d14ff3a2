//! Sends a backup to storage that speaks S3.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use fs_err::File;
use kimg_firstboot::config::Bucket;
use kimg_firstboot::sigv4::{Credentials, Headers, PAYLOAD_HEADER, Service};

use crate::cloud::aws;
use crate::http::Url;
use crate::node::Node;
use crate::system;

pub fn upload(node: &Node, bucket: &Bucket, path: &Path) -> Result<()> {
    let credentials = match &bucket.access_key_id {
        None => aws::credentials(node.metadata)?,
        Some(id) => {
            let secret = node.config.passwords.get(Bucket::PASSWORD).context("it has no secret")?;
            let (access_key_id, secret_access_key) = (id.clone(), secret.0.clone());
            Credentials { access_key_id, secret_access_key, session_token: None }
        }
    };
    let name = path.file_name().unwrap_or_default().display();
    let url = format!("{}/{name}", bucket.url.trim_end_matches('/'));
    // The server refuses a body that does not have this hash.
    let headers = Headers::from([(
        PAYLOAD_HEADER,
        hex::encode(system::sha256_of_stream(&mut File::open(path)?)?),
    )]);
    let service = Service { name: "s3", region: &bucket.region };
    let headers = credentials.sign(&service, "PUT", &url, headers, &[]);
    let body = (&mut File::open(path)? as _, fs_err::metadata(path)?.len());
    Url::parse(&url)?.send_signed("PUT", &headers, body, Duration::from_secs(540)).map(drop)
}
