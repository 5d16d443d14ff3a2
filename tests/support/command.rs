//! Running programs, and judging what they say.

use std::path::Path;
use std::process::{Child, Command, Output};

/// What a command printed, if it succeeded; else all that it said.
pub fn attempt(command: &mut Command) -> Result<String, String> {
    let Output { status, stdout, stderr } = command.output().expect("the program is installed");
    let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    if status.success() {
        return Ok(stdout.trim().into());
    }
    Err(format!("{command:?}: {status}\n{stdout}{stderr}"))
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    attempt(command).unwrap_or_else(|said| panic!("{said}"))
}

/// Runs a bash script in `folder`. Any command in it that fails, fails the test.
#[track_caller]
pub fn shell(folder: &Path, script: &str) -> String {
    succeed(Command::new("bash").args(["-euo", "pipefail", "-c", script]).current_dir(folder))
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

/// A program that ends with the test.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}
