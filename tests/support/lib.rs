//! What the tests of the real binaries share.

mod cluster;
mod command;
pub mod node;
pub mod project;
pub mod server;

use std::path::{Path, PathBuf};
use std::process::Command;

pub use command::{assert_has, attempt, shell, succeed};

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

pub fn kimg_path() -> PathBuf {
    profile_folder().join("kimg-under-test")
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
    program.ancestors().skip(1).find(|folder| !folder.ends_with("deps")).unwrap().to_owned()
}
