//! This node's part of the cluster's lock. Whoever has a majority's may change the cluster.
//!
//! It is not a Lease in the API, since some changes are made to bring the API back.

use std::sync::Mutex;
use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Lock(Mutex<Option<(String, Instant)>>);

impl Lock {
    /// Gives who has it, if another does.
    pub fn take(&self, holder: String, seconds: u32, now: Instant) -> Option<String> {
        let mut held = self.0.lock().unwrap();
        match &*held {
            Some((other, until)) if *other != holder && now < *until => Some(other.clone()),
            _ => held.replace((holder, now + Duration::from_secs(seconds.into()))).and(None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_passes_on_when_given_up_or_not_renewed() {
        let (lock, start) = (Lock::default(), Instant::now());
        let take = |who: &str, seconds, at| {
            lock.take(who.into(), seconds, start + Duration::from_secs(at))
        };
        assert_eq!(
            [take("a", 9, 0), take("a", 9, 5), take("b", 0, 10)],
            [None, None, Some("a".into())]
        );
        assert_eq!([take("b", 9, 14), take("b", 0, 15), take("a", 9, 15)], [None, None, None]);
    }
}
