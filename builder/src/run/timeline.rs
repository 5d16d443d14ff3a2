//! Follows the nodes' consoles, and shows how their boots go.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::io::Write;
use std::process::ExitStatus;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use kimg_firstboot::progress::{Event, Kind, LAST_STEP};
use nix::sys::signal::Signal;

use super::lab::Node;
use crate::problem::Problem;

const TAIL_LINES: usize = 20;

/// All that a run waits for comes through one channel.
pub enum Message {
    Console { node: String, line: String },
    NodeStopped { node: String, reason: String },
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
    has_several: bool,
    /// The nodes that are not yet ready, by name.
    booting: BTreeMap<String, Boot>,
}

#[derive(Default)]
struct Boot {
    /// The step that last started.
    step: Option<String>,
    step_log: Vec<String>,
    tail: VecDeque<String>,
}

impl Timeline {
    pub fn new(messages: Receiver<Message>, nodes: &[Node], show_console: bool) -> Self {
        let on = nodes.iter().filter(|node| !node.is_off());
        let booting = on.map(|node| (node.name.clone(), Boot::default())).collect();
        Self {
            messages,
            show_console,
            began: Instant::now(),
            has_several: nodes.len() > 1,
            booting,
        }
    }

    fn say_of(&self, node: &str, text: &str) {
        if self.has_several { self.say(&format!("{node:3}  {text}")) } else { self.say(text) }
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
        if let (Message::Console { node, line }, true) = (&message, self.show_console) {
            self.say_of(node, line);
        }
        Some(message)
    }

    pub fn hears_agent_within(&mut self, limit: Duration) -> Result<bool> {
        let deadline = Instant::now() + limit;
        while self.booting.values().any(|boot| boot.step.is_none()) {
            match self.next(Some(deadline)) {
                // QEMU prints this and pauses the machine.
                Some(Message::Console { line, .. }) if line.contains("KVM internal error") => {
                    return Ok(false);
                }
                Some(Message::Console { node, line }) => self.read(&node, &line)?,
                Some(Message::Signal(signal)) => bail!(Interrupted(signal)),
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    pub fn until_ready(&mut self, limit: Duration) -> Result<()> {
        let deadline = Instant::now() + limit;
        while let Some(first) = self.booting.keys().next() {
            match self.next(Some(deadline)) {
                Some(Message::Console { node, line }) => self.read(&node, &line)?,
                Some(Message::CommandEnded(_)) => {}
                Some(Message::Signal(signal)) => bail!(Interrupted(signal)),
                Some(Message::NodeStopped { node, reason }) => {
                    bail!(self.failure(&node, &format!("it stopped ({reason})"), Boot::last_words));
                }
                None => {
                    let cause = format!("it was not ready after {} s", limit.as_secs());
                    bail!(self.failure(first, &cause, Boot::last_words));
                }
            }
        }
        Ok(())
    }

    fn read(&mut self, node: &str, line: &str) -> Result<()> {
        let Some(boot) = self.booting.get_mut(node) else { return Ok(()) };
        let Some(Event { step, kind, text }) = Event::parse(line) else {
            boot.tail.push_back(line.into());
            boot.tail.drain(..boot.tail.len().saturating_sub(TAIL_LINES));
            let fail = |cause| bail!(self.failure(node, cause, Boot::last_words));
            return fatal_kernel_message(line).map_or(Ok(()), fail);
        };
        match kind {
            Kind::Started => boot.step = Some(step.clone()),
            Kind::Waiting => self.say_of(node, &format!("{step}: waiting for {text}")),
            Kind::Note => self.say_of(node, &format!("{step}: {text}")),
            Kind::Done => self.say_of(node, &step),
            Kind::Log => boot.step_log.push(text),
            Kind::Failed => bail!(self.failure(node, &text, |boot| boot.step_log.clone())),
        }
        if kind == Kind::Done && step == LAST_STEP {
            self.booting.remove(node);
        }
        Ok(())
    }

    fn failure(&self, node: &str, cause: &str, log: fn(&Boot) -> Vec<String>) -> Problem {
        let boot = self.booting.get(node);
        let when = match boot.map(|boot| &boot.step) {
            Some(Some(step)) => format!("at step `{step}`"),
            Some(None) => "before its agent started".into(),
            None => "after it was ready".into(),
        };
        let log: String =
            boot.into_iter().flat_map(log).map(|line| format!("\n| {line}")).collect();
        let node = if self.has_several { node } else { "the node" };
        let hint = "add --console to see all that the node prints";
        Problem::new(format!("{node} failed {when}: {cause}{log}")).hint(hint)
    }
}

impl Boot {
    fn last_words(&self) -> Vec<String> {
        self.tail.clone().into()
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
