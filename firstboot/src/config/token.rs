//! The token that lets a worker ask to join.

use std::fmt;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::pki::{Authority, random};

/// A Kubernetes bootstrap token: `[a-z0-9]{6}\.[a-z0-9]{16}`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct JoinToken(String);

fn is_digit(byte: &u8) -> bool {
    byte.is_ascii_lowercase() || byte.is_ascii_digit()
}

impl JoinToken {
    pub fn generate() -> Self {
        let digits = |count| -> String {
            let bytes = std::iter::repeat_with(random::<64>).flatten();
            bytes.filter(is_digit).take(count).map(char::from).collect()
        };
        Self(format!("{}.{}", digits(6), digits(16)))
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    /// The public id, and the secret.
    pub fn halves(&self) -> (&str, &str) {
        (&self.0[..6], &self.0[7..])
    }

    /// A CA that all who know the token can derive, and that only `kimg cluster` trusts.
    pub fn authority(&self) -> Result<Authority> {
        Authority::derived("join-token", &format!("kimg worker agent {}", self.0))
    }
}

impl TryFrom<String> for JoinToken {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_half = |half: &str, size| half.len() == size && half.as_bytes().iter().all(is_digit);
        match text.split_once('.') {
            Some((id, secret)) if is_half(id, 6) && is_half(secret, 16) => Ok(Self(text)),
            _ => Err("not a join token"),
        }
    }
}

impl fmt::Debug for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "JoinToken({})", self.halves().0)
    }
}
