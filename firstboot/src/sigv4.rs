//! AWS's Signature Version 4, for requests whose path needs no escaping and that have no query.

use std::collections::BTreeMap;

use ring::hmac;
use serde::Deserialize;
use time::OffsetDateTime;

use crate::sha256;

/// Stands for the hash of a body that the service does not want signed.
pub const UNSIGNED_PAYLOAD: &str = "UNSIGNED-PAYLOAD";
/// Where this is among the headers, it is taken for the body's hash.
pub const PAYLOAD_HEADER: &str = "x-amz-content-sha256";

/// As `aws configure export-credentials` prints them, and as an instance is given them.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Credentials {
    pub access_key_id: String,
    pub secret_access_key: String,
    #[serde(alias = "Token")]
    pub session_token: Option<String>,
}

/// By their names, in lower case.
pub type Headers = BTreeMap<&'static str, String>;

pub struct Service<'a> {
    pub name: &'a str,
    pub region: &'a str,
}

impl Service<'_> {
    /// With no slash at its end.
    pub fn endpoint(&self) -> String {
        let Self { name, region } = self;
        let own = format!("AWS_ENDPOINT_URL_{}", name.to_uppercase());
        let mut given = [&own, "AWS_ENDPOINT_URL"].into_iter().flat_map(std::env::var);
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let usual = format!("https://{name}.{region}.{domain}");
        given.find(|url| !url.is_empty()).unwrap_or(usual).trim_end_matches('/').into()
    }
}

impl Credentials {
    /// Gives `headers`, and those that sign the request.
    pub fn sign(
        &self,
        service: &Service,
        method: &str,
        url: &str,
        mut headers: Headers,
        body: &[u8],
    ) -> Headers {
        let hash = |bytes: &[u8]| hex::encode(sha256(bytes));
        let now = timestamp(OffsetDateTime::now_utc());
        let place = url.split_once("://").map_or(url, |(_scheme, rest)| rest);
        let (host, path) = place.split_once('/').unwrap_or((place, ""));
        headers.extend([("host", host.into()), ("x-amz-date", now.clone())]);
        headers.extend(self.session_token.clone().map(|token| ("x-amz-security-token", token)));

        let lines: String = headers.iter().map(|(name, it)| format!("{name}:{it}\n")).collect();
        let names = Vec::from_iter(headers.keys().copied()).join(";");
        let payload = headers.get(PAYLOAD_HEADER).cloned().unwrap_or_else(|| hash(body));
        let canonical = hash(format!("{method}\n/{path}\n\n{lines}\n{names}\n{payload}").as_ref());

        let scope = [&now[..8], service.region, service.name, "aws4_request"];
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
        headers.insert("authorization", authorization);
        headers
    }
}

/// Like `20300131T180000Z`.
pub fn timestamp(utc: OffsetDateTime) -> String {
    let ((year, month, day), (hour, minute, second)) = (utc.to_calendar_date(), utc.to_hms());
    format!("{year}{:02}{day:02}T{hour:02}{minute:02}{second:02}Z", u8::from(month))
}
