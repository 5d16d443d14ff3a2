//! Sends small files by TFTP: RFC 1350, with the options of RFC 2347 to 2349.

use std::net::UdpSocket;
use std::time::Duration;

use anyhow::{Result, bail};

pub const PORT: u16 = 69;

const READ: [u8; 2] = [0, 1];
const DATA: [u8; 2] = [0, 3];
const ACK: [u8; 2] = [0, 4];
const ERROR: [u8; 2] = [0, 5];
const OPTIONS: [u8; 2] = [0, 6];

/// What fits in an Ethernet frame, since firmware reassembles fragments badly.
const LARGEST_BLOCK: usize = 1468;
const ATTEMPTS: usize = 5;

pub struct Read {
    pub name: String,
    block: Option<usize>,
    wants_size: bool,
}

impl Read {
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let text = String::from_utf8_lossy(packet.strip_prefix(&READ)?).to_lowercase();
        let fields: Vec<_> = text.split('\0').collect();
        let ([name, _mode], options) = fields.split_first_chunk()?;
        let option = |key| options.as_chunks().0.iter().find(|[it, _]| *it == key).map(|it| it[1]);
        let block = option("blksize").and_then(|size| size.parse::<usize>().ok());
        Some(Self {
            // Some firmware ends the name with a stray byte.
            name: name.trim_start_matches('/').trim_end_matches('\u{fffd}').into(),
            block: block.filter(|size| *size >= 8).map(|size| size.min(LARGEST_BLOCK)),
            wants_size: option("tsize").is_some(),
        })
    }

    /// `client` is connected to whoever asked.
    pub fn answer(&self, client: &UdpSocket, file: Option<&[u8]>) -> Result<()> {
        let Some(file) = file else {
            return Ok(client.send(&[&ERROR, &b"\0\x01no such file\0"[..]].concat()).map(drop)?);
        };
        client.set_read_timeout(Some(Duration::from_secs(2)))?;
        let options = [("blksize", self.block), ("tsize", self.wants_size.then_some(file.len()))];
        let agreed =
            options.iter().filter_map(|(key, value)| Some(format!("{key}\0{}\0", (*value)?)));
        let agreed: String = agreed.collect();
        if !agreed.is_empty() {
            deliver(client, &[&OPTIONS, agreed.as_bytes()].concat(), 0)?;
        }
        // A block that is not full ends the file.
        let block = self.block.unwrap_or(512);
        for (index, start) in (0..=file.len()).step_by(block).enumerate() {
            let (number, bytes) = ((index + 1) as u16, &file[start..file.len().min(start + block)]);
            deliver(client, &[&DATA, &number.to_be_bytes(), bytes].concat(), number)?;
        }
        Ok(())
    }
}

fn deliver(client: &UdpSocket, packet: &[u8], number: u16) -> Result<()> {
    let mut reply = [0; 4];
    for _ in 0..ATTEMPTS {
        client.send(packet)?;
        // An old acknowledgement must not bring on a resend, or each block would go twice.
        for _ in 0..ATTEMPTS {
            match client.recv(&mut reply) {
                Ok(4) if reply[..2] == ACK && reply[2..] == number.to_be_bytes() => return Ok(()),
                Ok(_) if reply[..2] == ERROR => bail!("the client has had enough"),
                Ok(_) => {}
                Err(_) => break,
            }
        }
    }
    bail!("the client is silent")
}
