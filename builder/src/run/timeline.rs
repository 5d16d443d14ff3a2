//! Follows a node's console, and shows how its boot goes.

use std::collections::VecDeque;
use std::fmt;
use std::io::Write;
use std::process::ExitStatus;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use kimg_firstboot::progress::{Event, Kind, LAST_STEP};
use nix::sys::signal::Signal;

use crate::problem::Problem;

const TAIL_LINES: usize = 20;

/// All that a run waits for comes through one channel.
pub enum Message {
    Console(String),
    NodeStopped(String),
    Signal(Signal),
    CommandEnded(std::io::Result<ExitStatus>),
}

#[derive(Debug)]
pub struct Interrupted(pub Signal);

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "interrupted by {}", self.0)
    }
}

pub struct Timeline {
    messages: Receiver<Message>,
    show_console: bool,
    began: Instant,
    /// The step that last started.
    step: Option<String>,
    step_log: Vec<String>,
    tail: VecDeque<String>,
}

impl Timeline {
    pub fn new(messages: Receiver<Message>, show_console: bool) -> Self {
        let (step_log, tail) = Default::default();
        Self { messages, show_console, began: Instant::now(), step: None, step_log, tail }
    }

    pub fn say(&self, text: &str) {
        // A closed stderr must not keep the node from being cleaned up.
        let _ = writeln!(std::io::stderr(), "{:6.1} s  {text}", self.began.elapsed().as_secs_f32());
    }

    /// The next message, or `None` at the deadline.
    pub fn next(&self, deadline: Option<Instant>) -> Option<Message> {
        let message = match deadline {
            Some(end) => {
                self.messages.recv_timeout(end.checked_duration_since(Instant::now())?).ok()?
            }
            None => self.messages.recv().ok()?,
        };
        if let (Message::Console(line), true) = (&message, self.show_console) {
            self.say(line);
        }
        Some(message)
    }

    pub fn hears_agent_within(&mut self, limit: Duration) -> Result<bool> {
        let deadline = Instant::now() + limit;
        while self.step.is_none() {
            match self.next(Some(deadline)) {
                // QEMU prints this and pauses the machine.
                Some(Message::Console(line)) if line.contains("KVM internal error") => {
                    return Ok(false);
                }
                Some(Message::Console(line)) => drop(self.read(&line)?),
                Some(Message::Signal(signal)) => bail!(Interrupted(signal)),
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    pub fn until_ready(&mut self, limit: Duration) -> Result<()> {
        let deadline = Instant::now() + limit;
        let cause = loop {
            match self.next(Some(deadline)) {
                Some(Message::Console(line)) if self.read(&line)? => return Ok(()),
                Some(Message::Console(_) | Message::CommandEnded(_)) => {}
                Some(Message::Signal(signal)) => bail!(Interrupted(signal)),
                Some(Message::NodeStopped(reason)) => break format!("it stopped ({reason})"),
                None => break format!("it was not ready after {} s", limit.as_secs()),
            }
        };
        Err(self.failure(&cause, self.tail.iter()))
    }

    /// Takes in a console line, and says whether the node is now ready.
    fn read(&mut self, line: &str) -> Result<bool> {
        let Some(Event { step, kind, text }) = Event::parse(line) else {
            let fatal = fatal_kernel_message(line);
            self.tail.push_back(line.into());
            self.tail.drain(..self.tail.len().saturating_sub(TAIL_LINES));
            return fatal.map_or(Ok(false), |cause| Err(self.failure(cause, self.tail.iter())));
        };
        match kind {
            Kind::Started => self.step = Some(step.clone()),
            Kind::Waiting => self.say(&format!("{step}: waiting for {text}")),
            Kind::Note => self.say(&format!("{step}: {text}")),
            Kind::Done => self.say(&step),
            Kind::Log => self.step_log.push(text),
            Kind::Failed => return Err(self.failure(&text, self.step_log.iter())),
        }
        Ok(kind == Kind::Done && step == LAST_STEP)
    }

    fn failure<'a>(&self, cause: &str, log: impl Iterator<Item = &'a String>) -> anyhow::Error {
        let when = match &self.step {
            Some(step) => format!("at step `{step}`"),
            None => "before its agent started".into(),
        };
        let log: String = log.map(|line| format!("\n| {line}")).collect();
        let hint = "add --console to see all that the node prints";
        Problem::new(format!("the node failed {when}: {cause}{log}")).hint(hint).into()
    }
}

/// What the kernel may report, and the agent cannot.
fn fatal_kernel_message(line: &str) -> Option<&'static str> {
    if line.contains("verity: ") && line.ends_with("is corrupted") {
        return Some("dm-verity found its root altered");
    }
    if line.contains("Oops: int3") {
        return Some("its kernel hit a rare race in QEMU before 8.1: try again, or upgrade QEMU");
    }
    line.contains("Kernel panic - ").then_some("its kernel panicked")
}
