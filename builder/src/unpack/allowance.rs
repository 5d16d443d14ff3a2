//! Bounds what an archive may unpack to, so that a small one cannot fill the memory or the disk.

use std::cell::Cell;
use std::io::{self, Read};

const FREE: u64 = 256 << 20;
/// Software packs by 3 to 10 times, and zeros by over 1,000.
const MAX_RATIO: u64 = 200;
const MAX_HEADERS: u64 = 1 << 20;

pub struct Allowance {
    left: Cell<u64>,
    /// While a member's headers are read: what is left for those.
    left_for_headers: Cell<Option<u64>>,
}

impl Allowance {
    pub fn for_archive_of(size: u64) -> Self {
        let left = size.saturating_mul(MAX_RATIO).saturating_add(FREE);
        Self { left: left.into(), left_for_headers: None.into() }
    }

    /// Fails at once where reading `size` more bytes would.
    pub fn expect(&self, size: u64) -> io::Result<()> {
        if size <= self.left.get() {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "it unpacks to over {} MiB plus {MAX_RATIO} times its size, like a decompression bomb",
            FREE >> 20
        )))
    }

    /// Names and attributes are read into memory whole.
    pub fn for_headers<T>(&self, read: impl FnOnce() -> T) -> T {
        self.left_for_headers.set(Some(MAX_HEADERS));
        let headers = read();
        self.left_for_headers.set(None);
        headers
    }

    pub fn spend(&self, size: u64) -> io::Result<()> {
        if let Some(left) = self.left_for_headers.get() {
            let too_long = || io::Error::other("a member has over 1 MiB of names and attributes");
            self.left_for_headers.set(Some(left.checked_sub(size).ok_or_else(too_long)?));
        }
        self.expect(size).map(|()| self.left.update(|left| left - size))
    }

    pub fn meter(&self, plain: impl Read) -> impl Read {
        Metered { plain, allowance: self }
    }
}

struct Metered<'a, R> {
    plain: R,
    allowance: &'a Allowance,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.plain.read(buffer)?;
        self.allowance.spend(count as u64).map(|()| count)
    }
}
