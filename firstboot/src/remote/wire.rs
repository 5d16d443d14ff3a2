//! A message is a line of JSON, which says how many bytes follow it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Take, Write};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config::Version;

const MAX_LINE: u64 = 16 << 20;

pub struct Payload(Take<Box<dyn Read>>);

impl Default for Payload {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Self {
        let len = bytes.len() as u64;
        Self((Box::new(io::Cursor::new(bytes)) as Box<dyn Read>).take(len))
    }
}

impl Payload {
    pub fn of_file(path: impl AsRef<std::path::Path>) -> Result<Self> {
        let file: File = fs_err::File::open(path.as_ref())?.into();
        let len = file.metadata()?.len();
        Ok(Self((Box::new(file) as Box<dyn Read>).take(len)))
    }
}

pub fn send(
    stream: &mut dyn Write,
    message: &impl Serialize,
    Payload(payload): Payload,
) -> Result<()> {
    let line = serde_json::to_string(&(Version::<1>, message, payload.limit()))? + "\n";
    stream.write_all(line.as_bytes())?;
    io::copy(&mut BufReader::with_capacity(64 << 10, payload), stream)?;
    Ok(stream.flush()?)
}

/// Gives the message, and the bytes that follow it.
pub fn receive<T: DeserializeOwned>(
    stream: &mut dyn Read,
) -> Result<(T, Take<BufReader<&mut dyn Read>>)> {
    let (mut stream, mut line) = (BufReader::new(stream).take(MAX_LINE), String::new());
    stream.read_line(&mut line)?;
    let (_, message, len): (Version<1>, T, u64) =
        serde_json::from_str(&line).context("the message is not understood")?;
    stream.set_limit(len);
    Ok((message, stream))
}
