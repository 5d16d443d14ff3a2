//! Corrections of the clock.

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

/// Kubernetes's tokens allow for a minute.
const NOTICEABLE: Duration = Duration::from_secs(30);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

pub enum Correction {
    Back,
    FarForward,
}

pub fn await_correction() -> Result<Correction> {
    let timer = TimerFd::new(ClockId::CLOCK_REALTIME, TimerFlags::TFD_CLOEXEC)?;
    let never = Expiration::OneShot(TimeSpec::new(1 << 33, 0));
    let until_set =
        TimerSetTimeFlags::TFD_TIMER_ABSTIME | TimerSetTimeFlags::TFD_TIMER_CANCEL_ON_SET;
    loop {
        timer.set(never, until_set)?;
        let (shown, steady) = (SystemTime::now(), Instant::now());
        timer.wait()?;
        let (expected, now) = (shown + steady.elapsed(), SystemTime::now());
        if expected > now + NOTICEABLE {
            return Ok(Correction::Back);
        }
        if now > expected + DAY {
            return Ok(Correction::FarForward);
        }
    }
}
