//! Real disks under UEFI, in QEMU.

mod disk;
mod iso;
mod node;

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use kimg::run::console;
use kimg::run::qemu::{self, Accelerator};
use kimg_tests::node::turn;
use kimg_tests::{kimg, shell, succeed};
use tempfile::TempDir;

/// A machine's folder, with the image and a seed in it.
struct Bench {
    folder: TempDir,
    /// More arguments for QEMU.
    hardware: &'static str,
    _turn: File,
}

impl Bench {
    fn new(recipe: &str, hardware: &'static str) -> Self {
        let bench = Self { _turn: turn(), folder: tempfile::tempdir().unwrap(), hardware };
        fs::write(bench.path("probe.toml"), recipe).unwrap();
        succeed(kimg().current_dir(&bench.folder).args(["build", "probe.toml", "-o", "."]));
        fs::create_dir(bench.path("seed")).unwrap();
        fs::write(bench.path("seed/meta-data"), "local-hostname: probe\n").unwrap();
        fs::write(bench.path("seed/user-data"), "").unwrap();
        bench
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn shell(&self, script: &str) -> String {
        shell(self.folder.path(), script)
    }

    fn fresh(&self, disk: &str) {
        self.shell(&format!(
            "cp --sparse=always probe.raw {disk}; chmod u+w {disk}; truncate -s 6G {disk}"
        ));
    }

    fn boot_until(&self, disks: &[&str], last_line: &str) -> String {
        let mut qemu = qemu::machine(self.folder.path(), disks, Accelerator::Tcg).unwrap();
        qemu.args(self.hardware.split(' '));
        let mut qemu = qemu.stdout(Stdio::piped()).spawn().unwrap();
        let (sender, lines) = mpsc::channel();
        let mut serial = console::lines(qemu.stdout.take().unwrap());
        std::thread::spawn(move || serial.try_for_each(|line| sender.send(line)));

        let (deadline, mut console) = (Instant::now() + Duration::from_secs(1200), String::new());
        while let Ok(line) = lines.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            console.extend([&line, "\n"]);
            if line.contains(last_line) || line.contains("kimg: ") && line.contains(": failed") {
                break;
            }
        }
        qemu.kill().and_then(|()| qemu.wait()).unwrap();
        console
    }
}
