//! A disk becomes a snapshot through EBS's direct API, and that an AMI.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kimg_firstboot::sigv4::{Credentials, PAYLOAD_HEADER, Service, UNSIGNED_PAYLOAD};
use reqwest::blocking::Client;
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use super::{
    Built, UPLOAD_TIMEOUT, ask_program, await_cloud, clean_up, defer_interruption, go_on, refusal,
    variable,
};
use crate::digest::Digest;
use crate::problem::Problem;
use crate::recipe::Arch;
use crate::web::{self, Failure, Pause, Web};
use crate::{parallel, progress};

const BLOCK: u64 = 512 << 10;
const UPLOADS: usize = 32;
const ROOT_DEVICE: &str = "/dev/xvda";

#[derive(clap::Args)]
pub struct Args {
    /// [default: $AWS_REGION, or that of the AWS profile]
    #[arg(long)]
    region: Option<String>,
    /// The size of an instance's disk, unless it is launched with another
    #[arg(long, value_name = "GIB", default_value_t = 20)]
    volume_size: u64,
}

pub struct Aws {
    client: Client,
    credentials: Credentials,
    region: String,
    volume_size: u64,
}

fn credentials() -> Result<Credentials> {
    let [id, secret, session_token] =
        ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
            .map(|it| variable(&[it]));
    if let Some((access_key_id, secret_access_key)) = id.zip(secret) {
        return Ok(Credentials { access_key_id, secret_access_key, session_token });
    }
    let exported = ask_program("aws", "configure export-credentials").with_context(|| {
        let hint = "log in with AWS's `aws`, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
        Problem::new("there are no credentials for AWS").hint(hint)
    })?;
    serde_json::from_str(&exported).ok().context("`aws` printed no credentials")
}

/// The text of the first element of that name. EC2's ids and states need no unescaping.
fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    xml.split_once(&format!("<{name}>"))?.1.split('<').next()
}

impl Aws {
    pub fn connect(Args { region, volume_size }: Args, web: &Web) -> Result<Self> {
        let region = region.or(variable(&["AWS_REGION", "AWS_DEFAULT_REGION"]));
        let region = region.or_else(|| ask_program("aws", "configure get region").ok());
        let region = region.context(Problem::new("no AWS region is set").hint("give --region"))?;
        Ok(Self {
            client: web.client(Vec::new())?,
            credentials: credentials()?,
            region,
            volume_size,
        })
    }

    /// Returns the AMI's id.
    pub fn publish(&self, built: &Built) -> Result<String> {
        if let Some(id) = self.find(built)? {
            progress::note(format_args!("{} is published already, and stays as it is", built.name));
            return Ok(id);
        }
        let cramped = Problem::new(format!("the image needs {} GiB to boot", built.least_disk));
        ensure!(self.volume_size >= built.least_disk, cramped.hint("raise --volume-size"));
        defer_interruption()?;
        let request = json!({
            "VolumeSize": built.size.div_ceil(1 << 30),
            "Description": built.name,
            // So that a request which is repeated starts no second snapshot.
            "ClientToken": hex::encode(kimg_firstboot::pki::random::<16>()),
        });
        let headers = [("content-type", "application/json".into())];
        let started =
            self.call("ebs", Method::POST, "/snapshots", &headers, request.to_string().into())?;
        let started: Value = serde_json::from_str(&started)?;
        let snapshot = started["SnapshotId"].as_str().context("EBS named no snapshot")?;
        let registered = self.upload(built, snapshot).and_then(|()| self.register(built, snapshot));
        registered.inspect_err(|_| {
            clean_up(snapshot, self.ec2("DeleteSnapshot", &[("SnapshotId", snapshot)]))
        })
    }

    fn find(&self, built: &Built) -> Result<Option<String>> {
        let query =
            [("Owner.1", "self"), ("Filter.1.Name", "name"), ("Filter.1.Value.1", &built.name)];
        Ok(element(&self.ec2("DescribeImages", &query)?, "imageId").map(String::from))
    }

    /// Zeros are sent too, since a block that is left out reads as noise on an encrypted volume.
    fn upload(&self, built: &Built, snapshot: &str) -> Result<()> {
        let checksum = |digest: Digest| {
            let value = BASE64_STANDARD.encode(digest.0);
            vec![("x-amz-checksum", value), ("x-amz-checksum-algorithm", "SHA256".into())]
        };
        let bar = progress::bar(format!("uploading {snapshot}"), built.size);
        let digests = parallel::map(0..built.size.div_ceil(BLOCK), UPLOADS, |index| {
            go_on()?;
            let mut block = built.read(index * BLOCK, BLOCK)?;
            block.resize(BLOCK as usize, 0);
            let digest = Digest::of(&block);
            let mut headers = checksum(digest);
            headers.push(("x-amz-data-length", BLOCK.to_string()));
            headers.push((PAYLOAD_HEADER, UNSIGNED_PAYLOAD.into()));
            self.call(
                "ebs",
                Method::PUT,
                &format!("/snapshots/{snapshot}/blocks/{index}"),
                &headers,
                block,
            )?;
            bar.inc(BLOCK);
            Ok(digest.0)
        })?;
        drop(bar);

        let mut headers = checksum(Digest::of(digests.as_flattened()));
        headers.push(("x-amz-checksum-aggregation-method", "LINEAR".into()));
        headers.push(("x-amz-changedblockscount", digests.len().to_string()));
        self.call(
            "ebs",
            Method::POST,
            &format!("/snapshots/completion/{snapshot}"),
            &headers,
            Vec::new(),
        )?;
        await_cloud("the snapshot", || {
            match element(&self.ec2("DescribeSnapshots", &[("SnapshotId.1", snapshot)])?, "status")
            {
                Some("error") => bail!("EBS could not complete {snapshot}"),
                status => Ok(status == Some("completed")),
            }
        })
    }

    fn register(&self, built: &Built, snapshot: &str) -> Result<String> {
        let settings = [
            ("Name", &*built.name),
            ("Architecture", if built.arch == Arch::Amd64 { "x86_64" } else { "arm64" }),
            ("VirtualizationType", "hvm"),
            ("BootMode", "uefi"),
            ("EnaSupport", "true"),
            ("ImdsSupport", "v2.0"),
            ("RootDeviceName", ROOT_DEVICE),
            ("BlockDeviceMapping.1.DeviceName", ROOT_DEVICE),
            ("BlockDeviceMapping.1.Ebs.SnapshotId", snapshot),
            ("BlockDeviceMapping.1.Ebs.VolumeType", "gp3"),
            ("BlockDeviceMapping.1.Ebs.VolumeSize", &self.volume_size.to_string()),
            ("BlockDeviceMapping.1.Ebs.DeleteOnTermination", "true"),
        ];
        match self.ec2("RegisterImage", &settings) {
            Ok(reply) => Ok(element(&reply, "imageId").context("EC2 named no image")?.into()),
            // An attempt whose answer was lost may have taken the name.
            Err(error) => self.find(built).ok().flatten().ok_or(error),
        }
    }

    fn ec2(&self, action: &str, parameters: &[(&str, &str)]) -> Result<String> {
        let mut form = url::form_urlencoded::Serializer::new(String::new());
        form.extend_pairs([("Action", action), ("Version", "2016-11-15")]).extend_pairs(parameters);
        let headers = [("content-type", "application/x-www-form-urlencoded".into())];
        self.call("ec2", Method::POST, "/", &headers, form.finish().into())
            .context(action.to_owned())
    }

    fn call(
        &self,
        service: &str,
        method: Method,
        path: &str,
        headers: &[(&'static str, String)],
        body: Vec<u8>,
    ) -> Result<String> {
        let service = Service { name: service, region: &self.region };
        let url = service.endpoint() + path;
        web::retry(service.name, || {
            let headers = headers.iter().cloned().collect();
            let headers = self.credentials.sign(&service, method.as_str(), &url, headers, &body);
            let request = self.client.request(method.clone(), &url).timeout(UPLOAD_TIMEOUT);
            let request =
                headers.into_iter().fold(request, |it, (name, text)| it.header(name, text));
            match web::send(&self.client, request.body(body.clone()).build()?)? {
                response if response.status().is_success() => {
                    response.text().map_err(Failure::passing)
                }
                // EBS may not know a new snapshot for up to two minutes.
                response if response.status() == StatusCode::NOT_FOUND && method == Method::PUT => {
                    let error = anyhow::anyhow!("it does not know the snapshot yet");
                    Err(Failure::Passing(error, Pause::Doubling(Duration::from_secs(4))))
                }
                response => Err(refusal(response)),
            }
        })
    }
}
