//! A backup's file. It is a line of JSON and then frames, each a length and that many sealed bytes:
//! the cluster's keys, etcd's snapshot deflated, and an empty one that ends it.

use std::io::{self, BufRead, Read, Write};

use anyhow::{Context, Result, anyhow, ensure};
use flate2::Compression;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use crate::config::{Keys, Secrets, Version};
use crate::image::Description;
use crate::pki::random;

const FORMAT: &str = "kimg-backup";
pub const START: &str = r#"{"format":"kimg-backup""#;
const FRAME: u64 = 1 << 20;
const DAMAGED: &str = "it is damaged";

#[derive(Debug, Serialize, Deserialize)]
pub struct Header {
    format: String,
    version: Version<1>,
    /// The fingerprint of the cluster's CA.
    ca: String,
    #[serde(with = "time::serde::rfc3339")]
    pub taken: OffsetDateTime,
    pub revision: u64,
    /// Of the node that took it.
    pub image: Description,
    #[serde(with = "hex")]
    salt: [u8; 32],
}

/// A frame opens only in its own place, behind its own header.
struct Cipher {
    key: LessSafeKey,
    frames: u64,
}

impl Cipher {
    fn new(secrets: &Secrets, header: &[u8]) -> Self {
        let secret = Salt::new(HKDF_SHA256, header).extract(secrets.ca.key.der().secret_der());
        let key = secret.expand(&[FORMAT.as_bytes()], &AES_256_GCM).map(UnboundKey::from);
        Self { key: LessSafeKey::new(key.expect("a key is short")), frames: 0 }
    }

    fn next_nonce(&mut self) -> Nonce {
        self.frames += 1;
        let bytes = u128::from(self.frames).to_le_bytes();
        Nonce::assume_unique_for_key(std::array::from_fn(|index| bytes[index]))
    }

    fn write(&mut self, mut frame: Vec<u8>, out: &mut dyn Write) -> Result<()> {
        let nonce = self.next_nonce();
        let sealed = self.key.seal_in_place_append_tag(nonce, Aad::empty(), &mut frame);
        sealed.map_err(|_| anyhow!("a frame is too long"))?;
        out.write_all(&(frame.len() as u32).to_le_bytes())?;
        Ok(out.write_all(&frame)?)
    }

    fn read(&mut self, input: &mut dyn BufRead) -> Result<Vec<u8>> {
        let (mut len, mut frame) = ([0; 4], Vec::new());
        input.read_exact(&mut len).context("it is cut short")?;
        input.take(u64::from(u32::from_le_bytes(len)).min(2 * FRAME)).read_to_end(&mut frame)?;
        let nonce = self.next_nonce();
        Ok(self.key.open_in_place(nonce, Aad::empty(), &mut frame).ok().context(DAMAGED)?.into())
    }
}

pub fn seal(
    secrets: &Secrets,
    (revision, image): (u64, Description),
    snapshot: &mut dyn Read,
    out: &mut dyn Write,
) -> Result<()> {
    let (ca, taken) = (secrets.ca.certificate.fingerprint()?, OffsetDateTime::now_utc());
    let header = Header {
        format: FORMAT.into(),
        version: Version,
        ca,
        taken,
        revision,
        image,
        salt: random(),
    };
    let header = serde_json::to_string(&header)? + "\n";
    out.write_all(header.as_bytes())?;
    let mut cipher = Cipher::new(secrets, header.as_bytes());
    cipher.write(serde_json::to_vec(&secrets.keys)?, out)?;
    let mut deflated = flate2::read::DeflateEncoder::new(snapshot, Compression::fast());
    loop {
        let mut frame = Vec::new();
        let len = deflated.by_ref().take(FRAME).read_to_end(&mut frame)?;
        cipher.write(frame, out)?;
        if len == 0 {
            return Ok(());
        }
    }
}

/// What reaches `snapshot` is whole only if this succeeds.
pub fn open(
    secrets: &Secrets,
    input: &mut dyn Read,
    snapshot: &mut dyn Write,
) -> Result<(Header, Keys)> {
    let (mut input, mut line) = (io::BufReader::new(input), Vec::new());
    input.by_ref().take(FRAME).read_until(b'\n', &mut line)?;
    ensure!(line.starts_with(START.as_bytes()), "it is not a backup of kimg's");
    let header: Header = serde_json::from_slice(&line).context("its header cannot be read")?;
    ensure!(header.ca == secrets.ca.certificate.fingerprint()?, "it is another cluster's");

    let mut cipher = Cipher::new(secrets, &line);
    let keys = serde_json::from_slice(&cipher.read(&mut input)?).ok().context(DAMAGED)?;
    let mut inflater = flate2::write::DeflateDecoder::new(snapshot);
    loop {
        match &cipher.read(&mut input)?[..] {
            [] => return Ok(inflater.finish().map(|_| (header, keys))?),
            frame => inflater.write_all(frame)?,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_backup_opens_and_only_for_its_cluster() {
        let generate = || Secrets::generate(OffsetDateTime::now_utc()).unwrap();
        let (own, snapshot, mut file) = (generate(), b"a Secret, ".repeat(9), Vec::new());
        seal(&own, Default::default(), &mut &snapshot[..], &mut file).unwrap();
        let opened = |secrets, mut file: &[u8]| {
            let mut out = Vec::new();
            open(secrets, &mut file, &mut out).map(|(_, keys)| (keys, out)).ok()
        };
        assert_eq!(opened(&own, &file), Some((own.keys.clone(), snapshot)));
        let other = generate();
        assert_eq!(opened(&other, &file), None);
        assert!(!String::from_utf8_lossy(&file).contains(own.keys.join_token.text()));
        // A last length that is too great does no harm, since nothing follows.
        for at in (0..file.len()).filter(|at| !(17..=20).contains(&(file.len() - at))) {
            let mut damaged = file.clone();
            damaged[at] ^= 1;
            assert_eq!((opened(&own, &damaged), opened(&own, &file[..at])), (None, None), "{at}");
        }
    }
}
