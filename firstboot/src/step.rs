//! The named steps of a boot, reported on the console.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::mpsc::SyncSender;
use std::sync::{Mutex, OnceLock};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use kimg_firstboot::progress::{Event, Kind, LAST_STEP};
use nix::fcntl::OFlag;

use crate::system;

/// Proof that a step failed and that the console says so.
#[derive(Debug)]
pub struct Reported;

pub enum Poll<T> {
    Ready(T),
    /// What is awaited.
    Pending(String),
}

pub struct Step(&'static str);

/// The latest news of the latest step, which the console may not have been told.
static LATEST: Mutex<Option<Event>> = Mutex::new(None);

static COPIES: OnceLock<SyncSender<String>> = OnceLock::new();

/// Has every later line sent there too, unless they go somewhere already.
pub fn copy_to(sender: SyncSender<String>) -> bool {
    COPIES.set(sender).is_ok()
}

/// Where the boot is, unless it has ended well.
pub fn unfinished() -> Option<String> {
    let Event { step, kind, text } = LATEST.lock().unwrap().clone()?;
    match kind {
        Kind::Done if step == LAST_STEP => None,
        Kind::Waiting => Some(format!("{step}: waiting for {text}")),
        Kind::Failed => Some(format!("{step}: {text}")),
        _ => Some(format!("{step}: under way")),
    }
}

pub fn is_waiting_in(name: &str) -> bool {
    LATEST.lock().unwrap().as_ref().is_some_and(|it| it.step == name && it.kind == Kind::Waiting)
}

/// For a step that never ends in this process.
pub fn announce(name: &'static str) {
    Step(name).report(Kind::Started, "");
}

pub fn step<T>(name: &'static str, work: impl FnOnce(&Step) -> Result<T>) -> Result<T, Reported> {
    let step = Step(name);
    step.report(Kind::Started, "");
    let outcome = work(&step);
    match &outcome {
        Ok(_) => step.report(Kind::Done, ""),
        Err(error) => step.report(Kind::Failed, &format!("{error:#}")),
    }
    outcome.map_err(|_| Reported)
}

impl Step {
    pub fn note(&self, text: &str) {
        self.report(Kind::Note, text);
    }

    pub fn log(&self, lines: &str) {
        lines.lines().for_each(|line| self.report(Kind::Log, line));
    }

    /// Asks until the answer is ready: often at first, since a boot is made of short waits.
    pub fn wait<T>(&self, mut ask: impl FnMut() -> Result<Poll<T>>) -> Result<T> {
        let began = Instant::now();
        let mut remind_at = Duration::from_secs(5);
        loop {
            match ask()? {
                Poll::Ready(answer) => return Ok(answer),
                Poll::Pending(awaited) if began.elapsed() >= remind_at => {
                    self.report(Kind::Waiting, &awaited);
                    remind_at += Duration::from_secs(60);
                }
                Poll::Pending(awaited) => drop(self.remember(Kind::Waiting, &awaited)),
            }
            sleep((began.elapsed() / 50).clamp(Duration::from_millis(15), Duration::from_secs(1)));
        }
    }

    fn remember(&self, kind: Kind, text: &str) -> Event {
        LATEST.lock().unwrap().insert(Event::new(self.0, kind, text)).clone()
    }

    fn report(&self, kind: Kind, text: &str) {
        let line = format!("{}\n", self.remember(kind, text));
        // A console that cannot be written must not stop the boot. Under systemd, stderr is the
        // journal; for init it is one of the consoles.
        if std::process::id() != 1 {
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
        let _ = COPIES.get().map(|copies| copies.try_send(line.clone()));
        for console in consoles() {
            // Opened for each line, since a getty hangs up on all who hold its terminal.
            let mut options = OpenOptions::new();
            let file = options.write(true).custom_flags(OFlag::O_NOCTTY.bits()).open(console);
            let _ = file.and_then(|mut file| file.write_all(line.as_bytes()));
        }
    }
}

/// `/dev/console` is only the last of the kernel's consoles, and the operator may be at another.
fn consoles() -> Vec<String> {
    match std::fs::read_to_string("/sys/class/tty/console/active") {
        Ok(names) if !system::in_container() => {
            names.split_whitespace().map(|name| format!("/dev/{name}")).collect()
        }
        _ => vec!["/dev/console".into()],
    }
}
