//! Bounds what an archive may unpack to, so that a small one cannot fill the memory or the disk.

use std::cell::Cell;
use std::io::{self, Read};

const FREE: u64 = 256 << 20;
/// Software packs by 3 to 10 times, and zeros by over 1,000.
const MAX_RATIO: u64 = 200;

pub struct Allowance {
    left: Cell<u64>,
}

impl Allowance {
    pub fn for_archive_of(size: u64) -> Self {
        Self { left: Cell::new(size.saturating_mul(MAX_RATIO).saturating_add(FREE)) }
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

    pub fn spend(&self, size: u64) -> io::Result<()> {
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
