//! AWS's Signature Version 4, for requests whose path needs no escaping and that have no query.

use anyhow::Result;
use reqwest::blocking::Request;
use reqwest::header::{AUTHORIZATION, HOST};
use ring::hmac;
use serde::Deserialize;

use crate::digest::Digest;

/// As `aws configure export-credentials` prints them.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Credentials {
    pub access_key_id: String,
    pub secret_access_key: String,
    pub session_token: Option<String>,
}

impl Credentials {
    /// `payload` is the hash of the body.
    pub fn sign(
        &self,
        request: &mut Request,
        payload: &Digest,
        region: &str,
        service: &str,
    ) -> Result<()> {
        let now = humantime::format_rfc3339_seconds(std::time::SystemTime::now());
        let now = now.to_string().replace(['-', ':'], "");
        let (method, url) = (request.method().clone(), request.url().clone());
        let headers = request.headers_mut();
        headers.insert(HOST, url.authority().parse()?);
        headers.insert("x-amz-date", now.parse()?);
        if let Some(token) = &self.session_token {
            headers.insert("x-amz-security-token", token.parse()?);
        }
        let mut signed = Vec::from_iter(headers.keys().map(|name| name.as_str()));
        signed.sort();
        let line = |name: &&str| Ok(format!("{name}:{}\n", headers[*name].to_str()?));
        let (lines, names) =
            (signed.iter().map(line).collect::<Result<String>>()?, signed.join(";"));
        let canonical =
            Digest::of(format!("{method}\n{}\n\n{lines}\n{names}\n{payload}", url.path()));

        let scope = [&now[..8], region, service, "aws4_request"];
        let statement = format!("AWS4-HMAC-SHA256\n{now}\n{}\n{canonical}", scope.join("/"));
        let secret = format!("AWS4{}", self.secret_access_key).into_bytes();
        let signature = scope.into_iter().chain([&*statement]).fold(secret, |key, text| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().into()
        });
        let authorization = format!(
            "AWS4-HMAC-SHA256 Credential={}/{}, SignedHeaders={names}, Signature={}",
            self.access_key_id,
            scope.join("/"),
            hex::encode(signature)
        );
        headers.insert(AUTHORIZATION, authorization.parse()?);
        Ok(())
    }
}
