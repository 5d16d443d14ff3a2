//! A user's folder, with a recipe in it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use crate::node::within;
use crate::{assert_has, attempt, kimg_path, shell, succeed};

pub struct Project {
    folder: TempDir,
    has_own_store: bool,
    environment: Vec<(String, String)>,
}

impl Project {
    /// A recipe `t` that builds as `rootfs`, with an empty store in `store`.
    pub fn new(entries: &str) -> Self {
        let folder = tempfile::Builder::new().prefix("kimg test é").tempdir().unwrap();
        fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o755)).unwrap();
        let project = Self { folder, has_own_store: true, environment: Vec::new() };
        project.set_recipe(entries);
        project
    }

    /// The same, with the store that tests share, so that real packages are fetched once.
    pub fn with_shared_store(entries: &str) -> Self {
        Self { has_own_store: false, ..Self::new(entries) }
    }

    /// Sets a variable for each later command of kimg's.
    pub fn set_variable(&mut self, name: &str, value: impl ToString) {
        self.environment.push((name.to_owned(), value.to_string()));
    }

    /// Should a mirror be passed over, the real site is still out of kimg's reach. apt reads only
    /// lower-case variables, so it keeps its way.
    pub fn keep_to_loopback(&mut self) {
        self.set_variable("HTTPS_PROXY", "http://127.0.0.1:1");
        self.set_variable("NO_PROXY", "127.0.0.1");
    }

    pub fn set_recipe(&self, entries: &str) {
        self.write("recipe.toml", format!("name = 't'\nformats = ['rootfs']\n{entries}\n"));
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Waits for a program to write `text` to its log, unless a node's step fails first.
    #[track_caller]
    pub fn await_text(&self, file: &str, text: &str, limit: Duration) {
        within(limit, || {
            let said = String::from_utf8_lossy_owned(fs::read(self.path(file)).unwrap());
            assert!(said.contains(text) || !said.contains(": failed: "), "{said}");
            if said.contains(text) { Ok(()) } else { Err(format!("no {text:?} in:\n{said}")) }
        });
    }

    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        shell(self.folder(), script)
    }

    /// It reads the folder's `config.toml` if there is one, and none of the user's logins.
    pub fn kimg(&self, arguments: &str) -> Command {
        let mut kimg = crate::kimg();
        kimg.args(arguments.split_whitespace()).current_dir(self.folder());
        kimg.env("DOCKER_CONFIG", self.path("docker")).env("XDG_CONFIG_HOME", self.path("config"));
        kimg.env_remove("REGISTRY_AUTH_FILE").env_remove("XDG_RUNTIME_DIR");
        kimg.envs(self.environment.iter().cloned());
        if self.has_own_store {
            kimg.env("KIMG_STORE", self.path("store"));
        }
        if self.path("config.toml").exists() {
            kimg.env("KIMG_CONFIG", self.path("config.toml"));
        }
        kimg
    }

    /// kimg, run by `nobody` with no network and no PATH, and with every setting unusual.
    pub fn as_stranger(&self, arguments: &str) -> Command {
        fs::copy(kimg_path(), self.path("kimg")).unwrap();
        let mut command = Command::new("unshare");
        command
            .args(["--net", "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"])
            .args(["env", "-i", "PATH=", "KIMG_STORE=store", "TZ=Asia/Tokyo", "LC_ALL=tr_TR.UTF-8"])
            .args(["/bin/sh", "-c", "umask 077; exec ./kimg \"$@\"", "-"])
            .args(arguments.split(' '))
            .current_dir(self.folder());
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        succeed(&mut self.kimg(arguments))
    }

    /// What a command that succeeds says on stderr.
    #[track_caller]
    pub fn progress(&self, arguments: &str) -> String {
        let output = self.kimg(arguments).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{said}");
        said
    }

    /// Checks that the command fails, naming a next step and all of `parts`.
    #[track_caller]
    pub fn refuse(&self, arguments: &str, parts: &[&str]) {
        let said = attempt(&mut self.kimg(arguments)).expect_err("it should fail");
        ["exit status: 1\n", "\nhint: "].iter().chain(parts).for_each(|it| assert_has(&said, it));
    }

    /// Builds, and gives what the image has at each path.
    #[track_caller]
    pub fn build(&self) -> BTreeMap<String, Value> {
        self.run("build");
        let lines = self.read("out/t.files.jsonl");
        let lines = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.map(|line| (line["path"].as_str().unwrap().to_owned(), line)).collect()
    }

    /// A file of the built image, as GNU tar reads it.
    #[track_caller]
    pub fn image_file(&self, path: &str) -> String {
        self.shell(&format!("tar -xOf out/t.rootfs.tar '{}'", &path[1..]))
    }

    /// The hashes of the outputs in `folder`, which `sha256sum` has confirmed.
    #[track_caller]
    pub fn sums(&self, folder: &str) -> String {
        self.shell(&format!(
            "cd {folder} && sha256sum --quiet --check SHA256SUMS && cat SHA256SUMS"
        ))
    }

    /// The hashes of a build from an empty store.
    #[track_caller]
    pub fn clean_sums(&self) -> String {
        let store = TempDir::new().unwrap();
        succeed(self.kimg("build -o clean").env("KIMG_STORE", store.path()));
        self.sums("clean")
    }
}
