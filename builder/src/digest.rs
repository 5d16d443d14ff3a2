//! SHA-256 digests: of contents, and of everything that a cached result depends on.

use std::fmt;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;
use std::str::FromStr;

use hex::FromHex;
use kimg_firstboot::image::ImageId;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest as _, Sha256};
use uuid::Uuid;

/// Covers this kimg's code and the files that it carries.
pub const FINGERPRINT: &str = env!("KIMG_FINGERPRINT");

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, JsonSchema)]
#[schemars(with = "String")]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub fn of_reader(reader: impl Read) -> io::Result<Self> {
        let mut hasher = Hasher::default();
        io::copy(&mut BufReader::with_capacity(256 << 10, reader), &mut hasher)?;
        Ok(hasher.finish())
    }

    pub fn of_file(path: &Path) -> io::Result<Self> {
        Self::of_reader(fs_err::File::open(path)?)
    }

    pub fn of_value(value: &impl Serialize) -> Self {
        let mut hasher = Hasher::default();
        serde_json::to_writer(&mut hasher, value).expect("values have only text keys");
        hasher.finish()
    }

    /// A key for what this very build of kimg derives from `inputs`.
    pub fn cache_key(inputs: &impl Serialize) -> Self {
        Self::of_value(&(FINGERPRINT, inputs))
    }

    /// An id that follows from this digest, different for each `purpose`.
    pub fn uuid(&self, purpose: &str) -> Uuid {
        let Self(bytes) = Self::of_value(&(self, purpose));
        uuid::Builder::from_random_bytes(std::array::from_fn(|index| bytes[index])).into_uuid()
    }

    /// As OCI writes it.
    pub fn image_id(&self) -> ImageId {
        ImageId(std::array::from_fn(|index| self.0[index]))
    }

    pub fn prefixed(&self) -> String {
        format!("sha256:{self}")
    }

    pub fn short(&self) -> String {
        hex::encode(&self.0[..6])
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Digest {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        FromHex::from_hex(text.trim().trim_start_matches("sha256:"))
            .map(Self)
            .map_err(|_| anyhow::anyhow!("`{text}` is not a SHA-256 hash of 64 hex digits"))
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
        } else {
            Deserialize::deserialize(deserializer).map(Self)
        }
    }
}

#[derive(Clone, Default)]
pub struct Hasher(Sha256);

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> Digest {
        Digest(self.0.finalize().into())
    }
}

impl Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
