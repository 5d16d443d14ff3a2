//! What a run of several container nodes can do besides: lose power and disks, and be asked.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::node::Node;
use crate::{attempt, kimg, succeed};

impl Node {
    /// With more lines for the cluster file, and user-data for every node.
    pub fn configured(
        recipe: impl AsRef<Path>,
        settings: &str,
        user_data: &str,
        options: &str,
    ) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let settings = format!("name = 'test'\ncontrol_plane = ['192.0.2.1']\n{settings}");
        let mut options: Vec<_> = options.split(' ').map(String::from).collect();
        for (option, text) in [("cluster", &*settings), ("user-data", user_data)] {
            let file = folder.path().join(option);
            fs::write(&file, text).unwrap();
            options.push(format!("--{option}={}", file.display()));
        }
        Self::container(recipe, &options.iter().map(String::as_str).collect::<Vec<_>>())
    }

    pub fn folder_of(&self, name: &str) -> PathBuf {
        self.cluster_file.with_file_name(name)
    }

    #[track_caller]
    pub fn shell_on(&self, name: &str, script: &str) -> String {
        let enter = || self.try_enter(name, "--all").ok_or(format!("{name} is not up"));
        succeed(self.eventually(enter).args(["/bin/sh", "-ec", script]))
    }

    pub fn cut_power(&self, name: &str) {
        fs::write(self.folder_of(name).join("off"), "").unwrap();
        let running = self.folder_of(name).join("running");
        self.eventually(|| if running.exists() { Err(format!("{name} runs")) } else { Ok(()) });
    }

    pub fn switch_on(&self, name: &str) {
        fs::remove_file(self.folder_of(name).join("off")).unwrap();
    }

    /// Leaves the node off, with an empty disk and its old user-data.
    pub fn wipe(&self, name: &str) {
        self.cut_power(name);
        let state = self.folder_of(name).join("state");
        fs::remove_dir_all(&state).and_then(|()| fs::create_dir(&state)).unwrap();
    }

    /// `kimg cluster`, with the cluster file after the first of `words`.
    pub fn operator(&self, words: &str) -> Command {
        let mut words = words.split(' ');
        let mut command = kimg();
        command.arg("cluster").args(words.next()).arg(&self.cluster_file).args(words);
        command.env("KIMG_SOCKS", &self.socks);
        command
    }

    pub fn operate(&self, words: &str) -> Result<String, String> {
        attempt(&mut self.operator(words))
    }

    /// `kubectl`, until it succeeds.
    #[track_caller]
    pub fn ask(&self, words: &str) -> String {
        self.eventually(|| attempt(&mut self.kubectl_command(words)))
    }

    #[track_caller]
    pub fn create(&self, object: &Value) {
        let file = self.folder_of("object.json");
        fs::write(&file, object.to_string()).unwrap();
        self.ask(&format!("apply -f {}", file.display()));
    }

    /// Waits until the status is not healthy, and has `text` on the line of the node at `host`.
    #[track_caller]
    pub fn await_trouble(&self, host: &str, text: &str) {
        self.eventually(|| match self.operate("status") {
            Err(said) if said.lines().any(|it| it.starts_with(host) && it.contains(text)) => Ok(()),
            Err(said) | Ok(said) => Err(format!("{host} does not say {text:?}:\n{said}")),
        });
    }

    /// Waits until the status is healthy, with this many voters and workers.
    #[track_caller]
    pub fn await_health(&self, voters: usize, workers: usize) {
        self.eventually(|| {
            let table = self.operate("status")?;
            let counts = [" voter ", " worker "].map(|word| table.matches(word).count());
            if counts == [voters, workers] { Ok(()) } else { Err(table) }
        });
    }
}
