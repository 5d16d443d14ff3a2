//! Lengths of time, as people write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use serde::{Deserialize, Serialize};

use super::names::stored_as_text;

stored_as_text!(Span);

const UNITS: [(char, u32); 4] = [('d', 86_400), ('h', 3600), ('m', 60), ('s', 1)];

/// In seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String", into = "String")]
pub struct Span(pub u32);

impl Span {
    pub const HOUR: Self = Self(3600);

    pub fn duration(self) -> Duration {
        Duration::from_secs(self.0.into())
    }
}

impl FromStr for Span {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let seconds = UNITS.iter().find_map(|(unit, seconds)| {
            text.trim().strip_suffix(*unit)?.trim().parse::<u32>().ok()?.checked_mul(*seconds)
        });
        seconds.map(Self).with_context(|| format!("`{text}` is not like 90s, 10m, 6h or 30d"))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let whole = UNITS.into_iter().find(|(_, seconds)| self.0.is_multiple_of(*seconds));
        let (unit, seconds) = whole.expect("the last unit is a second");
        write!(f, "{}{unit}", self.0 / seconds)
    }
}
