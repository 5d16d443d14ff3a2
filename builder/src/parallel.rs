//! Runs jobs that block, on threads of their own, so that rayon's stay free for computing.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::Result;

/// Starts `job` on the items in order, `workers` at a time, until one fails. Results keep the
/// items' order, and so does the choice of error.
pub fn map<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    workers: usize,
    job: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let items: Vec<_> = items.into_iter().enumerate().collect();
    let workers = workers.min(items.len());
    let queue = Mutex::new(items.into_iter());
    let next = || queue.lock().expect("taking an item cannot panic").next();
    let failed = AtomicBool::new(false);
    let work = || {
        let mut results = Vec::new();
        while !failed.load(Ordering::Relaxed)
            && let Some((position, item)) = next()
        {
            let result = job(item);
            failed.fetch_or(result.is_err(), Ordering::Relaxed);
            results.push((position, result));
        }
        results
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..workers).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("a job panicked")).collect()
    });
    results.sort_by_key(|(position, _)| *position);
    results.into_iter().map(|(_, result)| result).collect()
}
