//! Values stored with a hash that also covers their key, so that neither damage nor a mix-up of
//! two entries goes unnoticed.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::digest::Digest;

pub fn seal(value: &impl Serialize, key: &Digest) -> Result<Vec<u8>> {
    let mut bytes = postcard::to_vec(value)?;
    bytes.extend(hash(&bytes, key).0);
    Ok(bytes)
}

pub fn open<T: DeserializeOwned>(bytes: &[u8], key: &Digest) -> Option<T> {
    let (bytes, seal) = bytes.split_last_chunk()?;
    (hash(bytes, key).0 == *seal).then(|| postcard::from_bytes(bytes).ok())?
}

fn hash(bytes: &[u8], key: &Digest) -> Digest {
    Digest::of_value(&(key, Digest::of(bytes)))
}
