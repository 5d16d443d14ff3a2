//! Tells failures that pass from those that do not, and waits out the first kind.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, anyhow};
use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::RETRY_AFTER;

use crate::problem::Problem;
use crate::progress;

/// Failures in a row, with nothing gained, before giving up.
const ATTEMPTS: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const FIRST_PAUSE_WHEN_THROTTLED: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub enum Failure {
    Passing(anyhow::Error, Pause),
    /// It got further than any attempt before it.
    Interrupted(anyhow::Error),
    Final(anyhow::Error),
}

pub enum Pause {
    /// From this, with each failure in a row.
    Doubling(Duration),
    Asked(Duration),
}

impl Failure {
    pub fn passing(error: impl Into<anyhow::Error>) -> Self {
        Self::Passing(error.into(), Pause::Doubling(FIRST_PAUSE))
    }

    /// What to make of a response whose status is not the one hoped for.
    pub fn of(response: &Response) -> Self {
        let status = response.status();
        let mut error = anyhow!(Refusal(status));
        let mut first_pause = FIRST_PAUSE;
        match status {
            StatusCode::TOO_MANY_REQUESTS => {
                let hint = "try again later, log in for a higher limit, or set a mirror";
                error = error.context(Problem::new("the server limits requests").hint(hint));
                first_pause = FIRST_PAUSE_WHEN_THROTTLED;
            }
            _ if status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT => {}
            _ => return Self::Final(error),
        }
        let seconds = super::header(response, RETRY_AFTER).and_then(|text| text.parse().ok());
        match seconds.map(Duration::from_secs) {
            Some(asked) if asked > LONGEST_PAUSE => Self::Final(error),
            Some(asked) => Self::Passing(error, Pause::Asked(asked)),
            None => Self::Passing(error, Pause::Doubling(first_pause)),
        }
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Final(error.into())
    }
}

#[derive(Debug)]
pub struct Refusal(pub StatusCode);

impl Refusal {
    pub fn is_absence(error: &anyhow::Error) -> bool {
        matches!(error.downcast_ref(), Some(Self(StatusCode::NOT_FOUND)))
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the server answered {}", self.0)
    }
}

impl std::error::Error for Refusal {}

/// The context of an error that waiting did not cure.
#[derive(Debug)]
pub(super) struct GaveUp;

impl fmt::Display for GaveUp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{ATTEMPTS} attempts failed")
    }
}

pub fn retry<T>(name: &str, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
    let mut failures = 0;
    loop {
        let (error, pause) = match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Final(error)) => return Err(error),
            Err(Failure::Passing(error, Pause::Asked(pause))) => (error, pause),
            Err(Failure::Passing(error, Pause::Doubling(first))) => {
                (error, first * (1 << failures))
            }
            Err(Failure::Interrupted(error)) => {
                failures = 0;
                (error, FIRST_PAUSE)
            }
        };
        failures += 1;
        if failures == ATTEMPTS {
            return Err(error.context(GaveUp));
        }
        progress::note(format_args!("retrying {name}: {}", error.root_cause()));
        std::thread::sleep(pause);
    }
}
