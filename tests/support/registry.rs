//! A real docker-registry on loopback, with TLS from a private authority and a login.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tempfile::TempDir;

use crate::image::{Blob, Layout};
use crate::node::within;
use crate::project::Project;
use crate::server::{Reply, Request};
pub use crate::tokens::{REFRESH_TOKEN, Tokens};
use crate::{shell, succeed};

pub const USER: &str = "builder";
pub const PASSWORD: &str = "a-password-to-keep";

/// Its certificate is also good for this name, which nothing resolves.
pub const ALIAS: &str = "registry.test";

const SET_UP: &str = r#"
    issue() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "$@" 2> /dev/null; }
    issue -keyout ca.key -out ca.crt -subj /CN=authority
    issue -keyout key -out certificate -subj /CN=registry -CA ca.crt -CAkey ca.key \
        -addext basicConstraints=CA:FALSE -addext "subjectAltName=IP:127.0.0.1,DNS:$alias"
    perl -e 'print "$ARGV[0]:", crypt($ARGV[1], q($2b$04$) . "." x 22)' "$user" "$password" > logins
"#;

pub struct Registry {
    /// With its port.
    pub host: String,
    pub tokens: Option<Tokens>,
    process: Child,
    folder: TempDir,
}

/// As Docker's config and an `Authorization` header have it.
pub fn encoded_login() -> String {
    BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}"))
}

impl Registry {
    pub fn with_passwords() -> Self {
        Self::start(None)
    }

    pub fn with_tokens() -> Self {
        Self::start(Some(Tokens::start()))
    }

    fn start(tokens: Option<Tokens>) -> Self {
        let folder = TempDir::new().unwrap();
        let path = |name| folder.path().join(name);
        shell(folder.path(), &format!("user={USER} password={PASSWORD} alias={ALIAS}\n{SET_UP}"));
        let passwords = json!({ "htpasswd": { "realm": "tests", "path": "logins" } });
        let config = json!({
            "version": 0.1,
            "storage": { "filesystem": { "rootdirectory": path("data") } },
            "http": { "addr": "127.0.0.1:0", "tls": { "certificate": "certificate", "key": "key" } },
            "auth": tokens.as_ref().map_or(passwords, Tokens::registry_settings),
        });
        fs::write(path("config.yml"), config.to_string()).unwrap();

        let [requests, log] = ["requests", "log"].map(|name| File::create(path(name)).unwrap());
        let mut serve = Command::new("docker-registry");
        serve
            .args(["serve", "config.yml"])
            .env_remove("REGISTRY_AUTH_FILE")
            .current_dir(&folder)
            .stdout(requests)
            .stderr(log);
        let process = serve.spawn().expect("scripts/setup provides docker-registry");
        let host = within(Duration::from_secs(60), || {
            let log = fs::read_to_string(path("log")).unwrap();
            let host = log.split_once("listening on ").and_then(|(_, rest)| rest.split_once(','));
            host.map(|(host, _)| host.to_owned()).ok_or(log)
        });
        let registry = Self { host, tokens, process, folder };
        registry.write_login(registry.path("docker"), &registry.host);
        registry
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn authority(&self) -> PathBuf {
        self.path("ca.crt")
    }

    /// Gives the project's Docker settings a login and the authority.
    pub fn admit(&self, project: &Project) {
        self.admit_at(project, &self.host);
    }

    /// The same, for another address that leads here.
    pub fn admit_at(&self, project: &Project, host: &str) {
        self.write_login(project.path("docker"), host);
    }

    fn write_login(&self, folder: PathBuf, host: &str) {
        let certificates = folder.join("certs.d").join(host);
        fs::create_dir_all(&certificates).unwrap();
        fs::copy(self.authority(), certificates.join("ca.crt")).unwrap();
        let config = json!({ "auths": { host: { "auth": encoded_login() } } });
        fs::write(folder.join("config.json"), config.to_string()).unwrap();
    }

    /// Starts a script, so that crane and skopeo can use the registry.
    pub fn exports(&self) -> String {
        let (ca, docker) = (self.authority(), self.path("docker"));
        format!(
            "export SSL_CERT_FILE={ca:?} DOCKER_CONFIG={docker:?} \
             REGISTRY_AUTH_FILE={docker:?}/config.json registry={}\n",
            self.host
        )
    }

    /// Runs a script in which `$registry` is the host.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        shell(self.folder.path(), &(self.exports() + script))
    }

    /// Returns the image's name in full.
    pub fn push(&self, name: &str, layout: &Layout, top: &Blob) -> String {
        let copy = "skopeo --insecure-policy copy --quiet --all --preserve-digests";
        self.shell(&format!("{copy} oci:{:?} docker://$registry/{name}", layout.offering(top)));
        format!("{}/{name}", self.host)
    }

    /// Of the manifest or index that `name` stands for, as skopeo sees it.
    pub fn digest_of(&self, name: &str) -> String {
        let hash =
            self.shell(&format!("skopeo inspect --raw docker://$registry/{name} | sha256sum"));
        format!("sha256:{}", &hash[..64])
    }

    /// Each as `METHOD PATH STATUS`.
    pub fn requests(&self) -> Vec<String> {
        let log = fs::read_to_string(self.path("requests")).unwrap();
        let request = |line: &str| {
            let words: Vec<_> = line.split_once('"')?.1.split(' ').collect();
            Some(format!("{} {} {}", words[0], words[1], words.get(3)?))
        };
        log.lines().filter_map(request).collect()
    }

    /// The file in which it keeps the blob with the hash `hex`.
    pub fn stored(&self, hex: &str) -> PathBuf {
        self.path(&format!("data/docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }

    /// Its answer to a GET that a server in front of it has taken.
    pub fn answer(&self, request: &Request) -> Reply {
        let scratch = TempDir::new().unwrap();
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--http1.1", "--noproxy", "*", "-o", "body", "-D", "-", "--cacert"]);
        curl.arg(self.authority()).arg(format!("https://{}{}", self.host, request.path));
        for (name, value) in &request.headers {
            curl.args(["-H", &format!("{name}: {value}")]);
        }
        let head = succeed(curl.current_dir(&scratch));
        let is_kept = |line: &&str| line.contains(": ") && !line.starts_with("Content-Length");
        Reply {
            headers: head.lines().filter(is_kept).flat_map(|line| [line, "\r\n"]).collect(),
            body: fs::read(scratch.path().join("body")).unwrap_or_default(),
            ..Reply::status(head.split(' ').nth(1).unwrap().parse().unwrap())
        }
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
