//! Ends a trial that takes too long. It runs beside systemd, since that and the agent may be at fault.

use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kimg_firstboot::layout::AGENT;
use nix::sys::reboot::{RebootMode, reboot};

use super::trial;
use crate::step;
use crate::system::{self, PRIVATE};

const FAILED_BOOT: &str = "/var/lib/kimg/failed-boot.log";

/// systemd-boot sets this when it starts an entry that has tries.
const COUNTED: &str =
    "/sys/firmware/efi/efivars/LoaderBootCountPath-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f";
/// Why a trial failed before it had a disk to write to.
const LAST_WORDS: &str =
    "/sys/firmware/efi/efivars/KimgFailure-6b696d67-7661-4172-8d1e-5b0c7a3f9e03";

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
    if Path::new(COUNTED).exists() {
        const LASTING: [u8; 4] = 7u32.to_le_bytes();
        let why = step::unfinished().unwrap_or_default();
        let _the_console_has_it_too =
            std::fs::write(LAST_WORDS, [&LASTING, why.as_bytes()].concat());
        sleep(Duration::from_secs(5));
        reboot_now()
    }
}

fn reboot_now() -> ! {
    let Err(error) = reboot(RebootMode::RB_AUTOBOOT);
    panic!("cannot reboot: {error}")
}

pub(super) fn collect_last_words() -> Result<()> {
    if let Some(variable) = system::read_if_present(LAST_WORDS)? {
        system::write_durably(FAILED_BOOT, variable.get(4..).unwrap_or_default(), PRIVATE)?;
        system::run("chattr", &["-i", LAST_WORDS])?;
        system::remove(LAST_WORDS)?;
    }
    Ok(())
}

pub fn failed_boot() -> Result<String> {
    let log = system::read_if_present(FAILED_BOOT)?.context("no failed boot has left a log")?;
    Ok(String::from_utf8_lossy(&log).into())
}
