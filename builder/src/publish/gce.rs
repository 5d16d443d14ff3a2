//! An archive goes to Cloud Storage, becomes an image of Compute Engine, and is deleted.

use anyhow::{Context, Result, bail, ensure};
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{CONTENT_RANGE, CONTENT_TYPE, RANGE};
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use super::{
    Built, UPLOAD_TIMEOUT, ask_program, await_cloud, clean_up, defer_interruption, go_on, refusal,
    variable,
};
use crate::digest::Digest;
use crate::problem::Problem;
use crate::progress;
use crate::recipe::Arch;
use crate::web::{self, Web};

const CHUNK: u64 = 8 << 20;
const STORAGE: &str = "https://storage.googleapis.com";
const FEATURES: [&str; 4] = ["UEFI_COMPATIBLE", "VIRTIO_SCSI_MULTIQUEUE", "GVNIC", "IDPF"];

#[derive(clap::Args)]
pub struct Args {
    /// The bucket that holds the archive until the image is made
    #[arg(long)]
    bucket: String,
    /// [default: $GOOGLE_CLOUD_PROJECT, or that of gcloud's settings]
    #[arg(long)]
    project: Option<String>,
}

pub struct Gce {
    client: Client,
    token: String,
    bucket: String,
    /// `projects/NAME/global`.
    scope: String,
    storage: String,
    compute: String,
}

fn token() -> Result<String> {
    if let Some(token) = variable(&["CLOUDSDK_AUTH_ACCESS_TOKEN", "GOOGLE_OAUTH_ACCESS_TOKEN"]) {
        return Ok(token);
    }
    let asked = match variable(&["GOOGLE_APPLICATION_CREDENTIALS"]) {
        Some(_) => ask_program("gcloud", "auth application-default print-access-token"),
        None => ask_program("gcloud", "auth print-access-token"),
    };
    let hint = "log in with Google's `gcloud`, or set GOOGLE_OAUTH_ACCESS_TOKEN";
    asked.context(Problem::new("there are no credentials for Google Cloud").hint(hint))
}

impl Gce {
    pub fn connect(Args { bucket, project }: Args, web: &Web) -> Result<Self> {
        let project = project.or(variable(&["CLOUDSDK_CORE_PROJECT", "GOOGLE_CLOUD_PROJECT"]));
        let project = project.or_else(|| ask_program("gcloud", "config get project").ok());
        let project = project.filter(|name| !name.is_empty());
        let project = project.context(Problem::new("no project is set").hint("give --project"))?;
        let endpoint = |name, usual: &str| {
            variable(&[name]).unwrap_or(usual.into()).trim_end_matches('/').to_owned()
        };
        Ok(Self {
            client: web.client(Vec::new())?,
            token: token()?,
            bucket: bucket.trim_start_matches("gs://").trim_end_matches('/').into(),
            scope: format!("projects/{project}/global"),
            storage: endpoint("STORAGE_EMULATOR_HOST", STORAGE),
            compute: endpoint(
                "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE",
                "https://compute.googleapis.com/compute/v1",
            ),
        })
    }

    /// Returns the image's id, as instances name it.
    pub fn publish(&self, built: &Built) -> Result<String> {
        let id = format!("{}/images/{}", self.scope, built.name);
        let url = format!("{}/{id}", self.compute);
        let status = || {
            let image = self.call(Method::GET, &url, &[StatusCode::NOT_FOUND], |it| it)?;
            let image = image.status().is_success().then(|| body(image)).transpose()?;
            anyhow::Ok(image.and_then(|it| it["status"].as_str().map(String::from)))
        };
        let delete = || self.call(Method::DELETE, &url, &[StatusCode::NOT_FOUND], |it| it);
        let is_ready = || match status()?.as_deref() {
            Some("READY") => Ok(true),
            Some("PENDING") => Ok(false),
            _ => bail!("Compute Engine could not make the image"),
        };
        match status()?.as_deref() {
            None => {}
            Some("READY" | "PENDING") => {
                progress::note(format_args!("{} is published already", built.name));
                return await_cloud("the image", is_ready).map(|()| id.clone());
            }
            Some(_) => {
                delete()?;
                await_cloud("a failed image to go", || Ok(status()?.is_none()))?;
            }
        }

        defer_interruption()?;
        let (object, bucket) = (format!("{}.tar.gz", built.name), &self.bucket);
        self.upload(built, &object)?;
        let made = self.insert(built, &object).and_then(|()| await_cloud("the image", is_ready));
        if made.is_err() && status().is_ok_and(|it| it.is_some_and(|it| it != "READY")) {
            clean_up(&id, delete());
        }
        let url = format!("{}/storage/v1/b/{bucket}/o/{object}", self.storage);
        let deleted = self.call(Method::DELETE, &url, &[StatusCode::NOT_FOUND], |it| it);
        clean_up(&format!("gs://{bucket}/{object}"), deleted);
        made.map(|()| id.clone())
    }

    /// An upload that is given up leaves no object.
    fn upload(&self, built: &Built, object: &str) -> Result<()> {
        let (storage, bucket, size) = (&self.storage, &self.bucket, built.size);
        let url =
            format!("{storage}/upload/storage/v1/b/{bucket}/o?uploadType=resumable&name={object}");
        let description = json!({ "name": object, "contentType": "application/gzip" });
        let started = self.call(Method::POST, &url, &[], |it| with_json(it, &description))?;
        let session = web::location(&started).context("Cloud Storage started no upload")?;

        let (bar, mut start) = (progress::bar(format!("uploading {object}"), size), 0);
        loop {
            go_on()?;
            // The server passes over what it has, so a chunk that failed is simply sent again.
            let chunk = built.read(start, CHUNK)?;
            let range = format!("bytes {start}-{}/{size}", start + chunk.len() as u64 - 1);
            let fill = |it: RequestBuilder| {
                it.header(CONTENT_RANGE, &range).body(chunk.clone()).timeout(UPLOAD_TIMEOUT)
            };
            let reply =
                self.call(Method::PUT, session.as_str(), &[StatusCode::PERMANENT_REDIRECT], fill)?;
            if reply.status().is_success() {
                return Ok(());
            }
            let last = web::header(&reply, RANGE)
                .and_then(|it| it.rsplit('-').next()?.parse::<u64>().ok());
            let next = last.map(|last| last + 1).filter(|next| (start + 1..size).contains(next));
            start = next.context("Cloud Storage took nothing of a chunk")?;
            bar.set_position(start);
        }
    }

    fn insert(&self, built: &Built, object: &str) -> Result<()> {
        let image = json!({
            "name": built.name,
            "architecture": if built.arch == Arch::Amd64 { "X86_64" } else { "ARM64" },
            "guestOsFeatures": FEATURES.map(|feature| json!({ "type": feature })),
            "rawDisk": { "source": format!("{STORAGE}/{}/{object}", self.bucket) },
        });
        // With an id, a request that is repeated gets the first one's operation.
        let request = Digest::of(kimg_firstboot::pki::random::<16>()).uuid("request");
        let scope = format!("{}/{}", self.compute, self.scope);
        let url = format!("{scope}/images?requestId={request}");
        let started = body(self.call(Method::POST, &url, &[], |it| with_json(it, &image))?)?;
        let url = format!("{scope}/operations/{}", started["name"].as_str().unwrap_or_default());
        await_cloud("the import", || {
            let operation = body(self.call(Method::GET, &url, &[], |it| it)?)?;
            let errors = &operation["error"]["errors"];
            ensure!(errors.is_null(), "Compute Engine refused the image: {errors}");
            Ok(operation["status"] == "DONE")
        })
    }

    /// Gives a success, or a response with one of the statuses in `also`.
    fn call(
        &self,
        method: Method,
        url: &str,
        also: &[StatusCode],
        fill: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        web::retry("Google Cloud", || {
            let request = fill(self.client.request(method.clone(), url).bearer_auth(&self.token));
            let response = web::send(&self.client, request.build()?)?;
            let status = response.status();
            if status.is_success() || also.contains(&status) {
                Ok(response)
            } else {
                Err(refusal(response))
            }
        })
    }
}

fn with_json(request: RequestBuilder, value: &Value) -> RequestBuilder {
    request.header(CONTENT_TYPE, "application/json").body(value.to_string())
}

fn body(response: Response) -> Result<Value> {
    Ok(serde_json::from_reader(response)?)
}
