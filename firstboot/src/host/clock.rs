//! Corrections of the clock.

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

/// Kubernetes's tokens allow for a minute.
const NOTICEABLE: Duration = Duration::from_secs(30);

/// Returns once the clock has been set back.
pub fn await_step_back() -> Result<()> {
    let timer = TimerFd::new(ClockId::CLOCK_REALTIME, TimerFlags::TFD_CLOEXEC)?;
    let never = Expiration::OneShot(TimeSpec::new(1 << 33, 0));
    let until_set =
        TimerSetTimeFlags::TFD_TIMER_ABSTIME | TimerSetTimeFlags::TFD_TIMER_CANCEL_ON_SET;
    loop {
        timer.set(never, until_set)?;
        let (shown, steady) = (SystemTime::now(), Instant::now());
        timer.wait()?;
        if shown + steady.elapsed() > SystemTime::now() + NOTICEABLE {
            return Ok(());
        }
    }
}
