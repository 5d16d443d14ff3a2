//! The programs that a run needs, and the threads that look after its nodes.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::lab::Node;
use super::timeline::Message;
use crate::problem::Problem;

/// Takes programs, each with the Debian package that has it.
pub fn require(programs: &[(&str, &str)]) -> Result<()> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    for (program, package) in [("setpriv", "util-linux")].iter().chain(programs) {
        if !std::env::split_paths(&path).any(|folder| folder.join(program).is_file()) {
            let hint = format!("install it (on Debian, the package {package})");
            bail!(Problem::new(format!("`kimg run` needs {program}")).hint(hint));
        }
    }
    Ok(())
}

pub fn complete(command: &mut Command) -> Result<()> {
    let output =
        command.process_group(0).output().with_context(|| format!("cannot run {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {}", complaint.trim());
    Ok(())
}

/// A thread that runs a node. Dropping this ends the node, and waits until it is gone.
pub struct Supervisor {
    stop: Option<Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

pub struct StopRequest(Receiver<()>);

impl Supervisor {
    /// `work` returns how the node ended by itself, or `None` if it was stopped.
    pub fn spawn(
        node: &Node,
        sender: Sender<Message>,
        work: impl FnOnce(StopRequest) -> Result<Option<ExitStatus>> + Send + 'static,
    ) -> Self {
        let node = node.name.clone();
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            let reason = match work(StopRequest(stopped)) {
                Ok(None) => return,
                Ok(Some(status)) => status.to_string(),
                Err(error) => format!("{error:#}"),
            };
            let _ = sender.send(Message::NodeStopped { node, reason });
        });
        Self { stop: Some(stop), thread: Some(thread) }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        drop(self.stop.take());
        self.thread.take().map(JoinHandle::join);
    }
}

impl StopRequest {
    /// Waits until `condition` holds and says so, unless the request comes first.
    pub fn or_until(&self, mut condition: impl FnMut() -> Result<bool>) -> Result<bool> {
        let mut pause = Duration::ZERO;
        while self.0.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            if condition()? {
                return Ok(true);
            }
            pause = Duration::from_millis(50);
        }
        Ok(false)
    }

    /// Waits for the child to end, unless the request comes first: then kills it, and gives `None`.
    pub fn or_exit_of(&self, child: &mut Child) -> Result<Option<ExitStatus>> {
        self.or_until(|| Ok(child.try_wait()?.is_some()))?;
        let status = child.try_wait()?;
        child.kill()?;
        child.wait()?;
        Ok(status)
    }
}
