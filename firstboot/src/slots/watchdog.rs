//! Ends a trial that takes too long. It runs beside systemd, since that and the agent may be at fault.

use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kimg_firstboot::layout::AGENT;
use nix::sys::reboot::{RebootMode, reboot};

use super::trial;
use crate::efi::Variable;
use crate::step;
use crate::system::{self, PRIVATE};

const FAILED_BOOT: &str = "/var/lib/kimg/failed-boot.log";

/// Why a trial failed before it had a disk to write to.
const LAST_WORDS: &str = "KimgFailure";

/// For init, once the state is mounted.
pub fn start_if_on_trial() -> Result<()> {
    if trial()?.is_some() {
        Command::new(AGENT).arg("watchdog").stdin(Stdio::null()).spawn()?;
    }
    Ok(())
}

pub fn run() -> ! {
    let began = Instant::now();
    loop {
        match trial() {
            Ok(None) => std::process::exit(0),
            Ok(Some(attempt)) if began.elapsed() < attempt.patience.duration() => {}
            _ => break,
        }
        sleep(Duration::from_secs(1));
    }
    std::thread::spawn(|| {
        step::step("trial", |step| {
            step.note("this image has not become healthy in time, so the node goes back");
            let journal = system::run("journalctl", &["--boot", "--lines=5000", "-o", "short-iso"]);
            let saved = journal.and_then(|text| system::write_durably(FAILED_BOOT, text, PRIVATE));
            system::run("systemctl", &["reboot"]).and(saved)
        })
    });
    sleep(Duration::from_secs(120));
    nix::unistd::sync();
    reboot_now()
}

/// For an init that cannot go on. It returns unless this boot is a trial.
pub fn give_up_if_on_trial() {
    // systemd-boot sets this when it starts an entry that has tries.
    if Variable::of_loader("LoaderBootCountPath").exists() {
        let why = step::unfinished().unwrap_or_default();
        let _the_console_has_it_too = Variable::of_kimg(LAST_WORDS).write(why.as_bytes());
        sleep(Duration::from_secs(5));
        reboot_now()
    }
}

fn reboot_now() -> ! {
    let Err(error) = reboot(RebootMode::RB_AUTOBOOT);
    panic!("cannot reboot: {error}")
}

pub(super) fn collect_last_words() -> Result<()> {
    let variable = Variable::of_kimg(LAST_WORDS);
    if let Some(words) = variable.read()? {
        system::write_durably(FAILED_BOOT, words, PRIVATE)?;
        variable.remove()?;
    }
    Ok(())
}

pub fn failed_boot() -> Result<String> {
    let log = system::read_if_present(FAILED_BOOT)?.context("no failed boot has left a log")?;
    Ok(String::from_utf8_lossy_owned(log))
}
