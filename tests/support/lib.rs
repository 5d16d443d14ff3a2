//! What the tests of the real binaries share.

pub mod clouds;
mod cluster;
mod command;
pub mod image;
pub mod node;
pub mod project;
pub mod registry;
pub mod relay;
pub mod server;
mod tokens;

use std::path::{Path, PathBuf};
use std::process::Command;

pub use command::{Running, assert_has, attempt, shell, succeed};
use sha2::{Digest, Sha256};

const PROGRAM: &str = "kimg-under-test";

/// For scripts: `mirror Debian` and `mirror Debian-Security` print the machine's own.
pub const MIRROR_FUNCTION: &str = "mirror() {
    apt-get indextargets --format '$(LABEL) $(REPO_URI)' |
        awk -v label=$1 '$1 == label { url = $2 } END { print url }'
}";

/// The `kimg` of this commit, with the store that tests share and none of the user's settings.
pub fn kimg() -> Command {
    let mut kimg = Command::new(kimg_path());
    kimg.env("KIMG_STORE", target_folder().join("test-store")).env("KIMG_CONFIG", "/dev/null");
    kimg
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Bytes that do not compress, the same for the same seed.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    for (block, index) in bytes.chunks_mut(32).zip(0u64..) {
        let hash = Sha256::new_with_prefix(seed.to_le_bytes()).chain_update(index.to_le_bytes());
        block.copy_from_slice(&hash.finalize()[..block.len()]);
    }
    bytes
}

pub fn kimg_path() -> PathBuf {
    profile_folder().join(PROGRAM)
}

/// Cargo's, where what is slow to fetch is kept between runs.
pub fn target_folder() -> PathBuf {
    profile_folder().parent().unwrap().to_owned()
}

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn profile_folder() -> PathBuf {
    let program = std::env::current_exe().unwrap();
    program.ancestors().find(|folder| folder.join(PROGRAM).exists()).unwrap().to_owned()
}
