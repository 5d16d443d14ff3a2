//! What Docker and Podman already know of a registry: the user's login, and whom to trust.

use std::env;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use docker_credential::CredentialRetrievalError::{HelperFailure, NoCredentialConfigured};
use docker_credential::{DockerCredential, get_credential_from_reader};

use crate::progress;
use crate::recipe::DOCKER_HUB;
use crate::site::{setting, user_folder};

/// Docker's key for its Hub. Podman's is the host.
const HUB_KEY: &str = "https://index.docker.io/v1/";

fn docker_folder() -> Option<PathBuf> {
    setting("DOCKER_CONFIG").or_else(|| Some(env::home_dir()?.join(".docker")))
}

fn podman_folder() -> Option<PathBuf> {
    Some(user_folder("XDG_CONFIG_HOME", ".config")?.join("containers"))
}

pub fn login(host: &str) -> Option<DockerCredential> {
    let files = [
        setting("REGISTRY_AUTH_FILE"),
        docker_folder().map(|folder| folder.join("config.json")),
        setting("XDG_RUNTIME_DIR").map(|folder| folder.join("containers/auth.json")),
        podman_folder().map(|folder| folder.join("auth.json")),
    ];
    let keys = if host == DOCKER_HUB { &[HUB_KEY, host][..] } else { &[host] };
    files.iter().flatten().find_map(|file| keys.iter().find_map(|key| login_in(file, key)))
}

/// A login that cannot be had is only noted, since most images need none.
fn login_in(file: &Path, key: &str) -> Option<DockerCredential> {
    let flaw = match get_credential_from_reader(BufReader::new(File::open(file).ok()?), key) {
        Ok(login) => return Some(login),
        Err(NoCredentialConfigured) => return None,
        Err(HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => {
            return None;
        }
        // What a helper printed may hold the secret.
        Err(HelperFailure { helper, .. }) => format!("{helper} failed"),
        Err(error) => error.to_string().to_lowercase(),
    };
    progress::note(format_args!("no login for {key} from {}: {flaw}", file.display()));
    None
}

/// The files of the certificate authorities that are trusted for `host` alone.
pub fn authorities(host: &str) -> Vec<PathBuf> {
    let system = ["/etc/docker", "/etc/containers"].map(PathBuf::from);
    let folders = system.into_iter().chain(docker_folder()).chain(podman_folder());
    let listings = folders.flat_map(|folder| folder.join("certs.d").join(host).read_dir());
    let files = listings.flatten().flatten().map(|entry| entry.path());
    files.filter(|file| file.extension().is_some_and(|it| it == "crt")).collect()
}
