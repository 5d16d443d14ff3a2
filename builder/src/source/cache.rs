//! Takes pinned downloads from the site's cache, a repository in which each is a blob.
//!
//! The cache is asked only by hash, so it can save a download but never choose one.

use anyhow::Result;

use super::Sources;
use super::fetch::WrongHash;
use crate::lock::{Lock, Pin};
use crate::oci::Kind;
use crate::registry::Remote;
use crate::web::{CONNECTIONS, Refusal};
use crate::{parallel, progress};

impl Sources<'_> {
    /// Whatever goes wrong, the origins are still there.
    pub(super) fn fetch_cached(&self, lock: &Lock) {
        let Some(cache) = self.network.site.cache.as_ref().filter(|_| !self.offline) else {
            return;
        };
        let missing: Vec<_> = lock.pins().filter(|pin| !self.store.has(&pin.sha256)).collect();
        let fetch = |pin| self.take_cached(&self.network.open(cache)?, pin);
        if let Err(error) = parallel::map(&missing, CONNECTIONS, fetch) {
            progress::note(format_args!("going on without the cache {cache}: {error:#}"));
        }
    }

    fn take_cached(&self, cache: &Remote, pin: &Pin) -> Result<()> {
        match self.once(pin, || self.download_from(cache, Kind::Blob, pin)) {
            Err(error) if Refusal::is_absence(&error) => Ok(()),
            Err(error) if error.is::<WrongHash>() => {
                progress::note(format_args!("the cache has wrong bytes for {}", pin.name));
                Ok(())
            }
            outcome => outcome,
        }
    }
}
