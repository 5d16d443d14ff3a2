//! Serves the baked images to containerd, straight from the read-only root.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kimg_firstboot::layout::{IMAGE_NAME, short_name};
use serde::Deserialize;

use crate::system;

/// Only root can bind a port this low, so nobody else can stand in while the agent restarts.
pub const ADDRESS: &str = "127.0.0.1:810";

#[derive(Default, Deserialize)]
struct Index {
    manifests: Vec<Descriptor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    media_type: String,
    digest: String,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

#[derive(Debug, PartialEq)]
struct Blob {
    digest: String,
    /// `None` for a manifest that only an image index lists. It states its own type.
    media_type: Option<String>,
}

pub struct BakedImages {
    layout: PathBuf,
    by_name: BTreeMap<String, Descriptor>,
}

impl BakedImages {
    pub fn open(layout: &Path) -> Result<Self> {
        let index = system::read_if_present(layout.join("index.json"))?;
        let index = index.map(|json| serde_json::from_slice::<Index>(&json)).transpose();
        let manifests = index.context("the baked images' index")?.unwrap_or_default().manifests;
        let named = |entry: Descriptor| Some((entry.annotations.get(IMAGE_NAME)?.clone(), entry));
        Ok(Self {
            layout: layout.into(),
            by_name: manifests.into_iter().filter_map(named).collect(),
        })
    }

    /// The full name of an image whose repository's last part is `name`.
    pub fn called(&self, name: &str) -> Option<&str> {
        self.by_name.keys().map(String::as_str).find(|full| short_name(full) == name)
    }

    pub fn names(&self) -> Vec<String> {
        self.by_name.keys().cloned().collect()
    }

    /// Each image's name less any digest, with its digest.
    pub fn tags(&self) -> impl Iterator<Item = (&str, &str)> {
        self.by_name.iter().map(|(name, it)| (name.split('@').next().unwrap_or(name), &*it.digest))
    }

    pub fn serve(self: Arc<Self>, listener: TcpListener) {
        for stream in listener.incoming().flatten() {
            let images = self.clone();
            // containerd reports a failed request itself, and tries again.
            std::thread::spawn(move || images.answer(&stream).ok());
        }
    }

    fn answer(&self, mut stream: &TcpStream) -> Result<()> {
        stream.set_read_timeout(Some(Duration::from_secs(10)))?;
        let mut lines = BufReader::new(stream.take(16 << 10)).lines().map_while(Result::ok);
        let request = lines.next().unwrap_or_default();
        lines.take_while(|header| !header.is_empty()).for_each(drop);

        let mut words = request.split(' ');
        let method = words.next().filter(|method| ["GET", "HEAD"].contains(method));
        let blob = method.and(words.next()).and_then(|target| self.find(target));
        let Some((path, blob)) = blob.and_then(|blob| Some((self.path_of(&blob.digest)?, blob)))
        else {
            let reply = "HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
            return Ok(stream.write_all(reply.as_bytes())?);
        };
        let media_type = blob.media_type.map_or_else(|| stated_type(&path), Ok)?;
        let mut file = std::fs::File::open(path)?;
        let head = format!(
            "HTTP/1.1 200 OK\r\nContent-Type: {media_type}\r\nContent-Length: {}\r\n\
             Docker-Content-Digest: {}\r\nConnection: close\r\n\r\n",
            file.metadata()?.len(),
            blob.digest,
        );
        stream.write_all(head.as_bytes())?;
        if method == Some("GET") {
            io::copy(&mut file, &mut stream)?;
        }
        Ok(())
    }

    /// Reads `/v2/REPOSITORY/{manifests,blobs}/REFERENCE?ns=REGISTRY`, as a mirror is asked.
    fn find(&self, target: &str) -> Option<Blob> {
        let (path, query) = target.strip_prefix("/v2/")?.split_once('?')?;
        let registry = query.split('&').find_map(|pair| pair.strip_prefix("ns="))?;
        let (path, reference) = path.rsplit_once('/')?;
        let by_digest = |media_type| Some(Blob { digest: reference.into(), media_type });
        match path.rsplit_once('/')? {
            (_, "blobs") => by_digest(Some("application/octet-stream".into())),
            (repository, "manifests") => {
                let wanted = format!("{}/{repository}:{reference}", registry.replace("%3A", ":"));
                let listed = self.by_name.iter().find(|(name, entry)| {
                    name.split('@').next() == Some(&wanted) || entry.digest == reference
                });
                let Some((_, entry)) = listed else { return by_digest(None) };
                Some(Blob {
                    digest: entry.digest.clone(),
                    media_type: Some(entry.media_type.clone()),
                })
            }
            _ => None,
        }
    }

    fn path_of(&self, digest: &str) -> Option<PathBuf> {
        let hex = digest.strip_prefix("sha256:")?;
        let path = self.layout.join("blobs/sha256").join(hex);
        (hex.bytes().all(|byte| byte.is_ascii_hexdigit()) && path.is_file()).then_some(path)
    }
}

fn stated_type(manifest: &Path) -> Result<String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Manifest {
        media_type: Option<String>,
    }
    let manifest: Manifest =
        serde_json::from_reader(BufReader::new(fs_err::File::open(manifest)?))?;
    Ok(manifest.media_type.unwrap_or_else(|| "application/vnd.oci.image.manifest.v1+json".into()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn serves_what_is_baked_and_nothing_else() {
        let layout = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| system::write(layout.path().join(name), text, 0o644);
        let name = "example.org:5000/k8s/pause:3";
        let entry =
            json!({"mediaType": "a/b", "digest": "sha256:aa", "annotations": {IMAGE_NAME: name}});
        write("index.json", &json!({ "manifests": [entry] }).to_string()).unwrap();
        write("blobs/sha256/aa", "listed").unwrap();
        write("blobs/sha256/bb", r#"{"mediaType":"c/d"}"#).unwrap();

        let images = Arc::new(BakedImages::open(layout.path()).unwrap());
        assert_eq!((images.called("pause"), images.called("k8s")), (Some(name), None));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(|| images.serve(listener));

        let client = crate::api::client().build().new_agent();
        let get = |path: &str| {
            let mut reply = client.get(format!("http://{address}/v2/{path}")).call().unwrap();
            let media_type = reply.body().mime_type().unwrap_or_default().to_owned();
            format!(
                "{} {media_type} {}",
                reply.status(),
                reply.body_mut().read_to_string().unwrap()
            )
        };
        assert_eq!(get("k8s/pause/manifests/3?ns=example.org%3A5000"), "200 OK a/b listed");
        assert_eq!(get("x/manifests/sha256:aa?ns=y"), "200 OK a/b listed");
        assert!(get("x/manifests/sha256:bb?ns=y").starts_with("200 OK c/d"));
        assert_eq!(get("x/blobs/sha256:aa?ns=y"), "200 OK application/octet-stream listed");
        for absent in
            ["k8s/pause/manifests/3?ns=y", "x/blobs/sha256:cc?ns=y", "x/blobs/sha256:..?ns=y"]
        {
            assert!(get(absent).starts_with("404"), "{absent}");
        }
    }

    #[test]
    fn fuzzing_finds_no_file_outside_the_blobs() {
        let layout = tempfile::tempdir().unwrap();
        system::write(layout.path().join("blobs/sha256/aa"), "", 0o644).unwrap();
        let images = BakedImages::open(layout.path()).unwrap();
        kimg_fuzz::text(
            &["/v2/a/b/blobs/sha256:aa?ns=c", "/v2/a/manifests/sha256:aa?d&ns=c"],
            |target| {
                let path = images.find(target).and_then(|blob| images.path_of(&blob.digest));
                path.inspect(|path| assert_eq!(*path, layout.path().join("blobs/sha256/aa")))
                    .is_some()
            },
        );
    }
}
