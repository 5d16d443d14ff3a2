//! AWS, with the credentials of the instance's profile.

use anyhow::{Context, Result};
use kimg_firstboot::sigv4::{Credentials, Headers, Service};
use serde_json::{Value, json};

use super::{TIMEOUT, is_plain};
use crate::http::Url;
use crate::metadata::Metadata;

pub fn credentials(metadata: &Metadata) -> Result<Credentials> {
    const ROLES: &str = "latest/meta-data/iam/security-credentials/";
    let role = metadata.ask_service(ROLES).context("the instance has no profile")?;
    let given = metadata.ask_service(&format!("{ROLES}{}", role.trim()))?;
    serde_json::from_str(&given).ok().context("the instance's profile gives no credentials")
}

fn post(metadata: &Metadata, service: &Service, headers: Headers, body: &str) -> Result<String> {
    let url = service.endpoint() + "/";
    let headers = credentials(metadata)?.sign(service, "POST", &url, headers, body.as_bytes());
    let body = (&mut body.as_bytes() as _, body.len() as u64);
    Url::parse(&url)?.send_signed("POST", &headers, body, TIMEOUT)
}

pub fn secret(metadata: &Metadata, region: &str, arn: &str) -> Result<String> {
    let headers = Headers::from([
        ("content-type", "application/x-amz-json-1.1".into()),
        ("x-amz-target", "secretsmanager.GetSecretValue".into()),
    ]);
    let (service, request) =
        (Service { name: "secretsmanager", region }, json!({ "SecretId": arn }));
    let reply: Value =
        serde_json::from_str(&post(metadata, &service, headers, &request.to_string())?)?;
    Ok(reply["SecretString"].as_str().context("the secret is not text")?.into())
}

pub fn is_gone(metadata: &Metadata, zone: &str, id: &str) -> Result<bool> {
    let region = metadata.instance.region.as_deref().unwrap_or_default();
    if !is_plain(&[region, id]) || !zone.starts_with(region) {
        return Ok(false);
    }
    let headers = Headers::from([("content-type", "application/x-www-form-urlencoded".into())]);
    let query = format!(
        "Action=DescribeInstances&Version=2016-11-15&Filter.1.Name=instance-id&Filter.1.Value.1={id}"
    );
    let reply = post(metadata, &Service { name: "ec2", region }, headers, &query)?;
    let is_listed = reply.contains(&format!("<instanceId>{id}<"));
    Ok(reply.contains("<DescribeInstancesResponse")
        && (!is_listed || reply.contains("<name>terminated<")))
}
