//! Runs the user's command while the node is up.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kimg_firstboot::progress::{Event, Kind};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::exit_code_for_signal;
use super::timeline::{Message, Timeline};
use crate::process::tethered;

/// How long a command has to end once it is told to.
const GRACE: Duration = Duration::from_secs(5);

pub fn run(
    words: &[OsString],
    environment: &[(&str, OsString)],
    sender: Sender<Message>,
    timeline: &mut Timeline,
) -> Result<ExitCode> {
    let shell = std::env::var_os("SHELL").unwrap_or("/bin/sh".into());
    let (program, arguments) = words.split_first().unwrap_or_else(|| {
        timeline.say("starting a shell; leave it to throw the cluster away");
        (&shell, &[])
    });
    let mut command = tethered(program);
    let child = command.args(arguments).envs(environment.iter().cloned()).spawn();
    let mut child = child.with_context(|| format!("cannot run {}", program.display()))?;
    let pid = Pid::from_raw(child.id().try_into()?);
    std::thread::spawn(move || sender.send(Message::CommandEnded(child.wait())));

    let mut kill_at = None;
    loop {
        match timeline.next(kill_at) {
            Some(Message::CommandEnded(status)) => {
                let status = status?;
                let by_signal = || exit_code_for_signal(status.signal().unwrap_or_default());
                return Ok(status.code().map_or_else(by_signal, |code| ExitCode::from(code as u8)));
            }
            // The terminal has sent Ctrl-C to the command too, which may well carry on.
            Some(Message::Signal(Signal::SIGINT)) if std::io::stdin().is_terminal() => {}
            Some(Message::Signal(signal)) => {
                let _ = kill(pid, signal);
                kill_at.get_or_insert(Instant::now() + GRACE);
            }
            None => {
                let _ = kill(pid, Signal::SIGKILL);
                kill_at = None;
            }
            Some(Message::NodeStopped { node, reason }) => {
                timeline.say(&format!("{node} stopped ({reason})"))
            }
            Some(Message::Console { node, line }) => {
                if let Some(Event { step, kind: Kind::Failed, text }) = Event::parse(&line) {
                    timeline.say(&format!("{node} failed at step `{step}`: {text}"));
                }
            }
        }
    }
}
