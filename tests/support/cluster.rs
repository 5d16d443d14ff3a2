//! What a run of several container nodes can do besides: lose power and disks, and be asked.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::node::Node;
use crate::{attempt, kimg, succeed};

impl Node {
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
    pub fn operate(&self, words: &str) -> Result<String, String> {
        let mut words = words.split(' ');
        let mut command: Command = kimg();
        command.arg("cluster").args(words.next()).arg(&self.cluster_file).args(words);
        attempt(command.env("KIMG_SOCKS", &self.socks))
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
