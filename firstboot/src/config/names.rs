//! Names of machines. They end up in certificates, flags and config files, so they are checked once.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;
use std::num::NonZeroU16;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use serde::{Deserialize, Deserializer, Serialize, de};

use super::API_PORT;

/// Stores a type as the text that its `FromStr` and `Display` agree on.
macro_rules! stored_as_text {
    ($($name:ty),*) => {$(
        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(text: String) -> Result<Self> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> String {
                value.to_string()
            }
        }
    )*};
}
pub(super) use stored_as_text;
stored_as_text!(DnsName, Host, Endpoint);

/// A name as RFC 1123 has it, in lower case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String", into = "String")]
pub struct DnsName(String);

impl DnsName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether `text` is a name just as it stands.
    pub fn is_spelled(text: &str) -> bool {
        text.parse::<Self>().is_ok_and(|name| name.0 == text)
    }

    /// The name without its domain.
    pub fn first_label(&self) -> Self {
        Self(self.0.split('.').next().unwrap_or_default().into())
    }
}

impl FromStr for DnsName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().strip_suffix('.').unwrap_or(text.trim()).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
                && label.trim_matches('-') == label
        };
        ensure!(
            name.len() <= 253 && name.split('.').all(is_label),
            "`{text}` is not a DNS name (letters, digits and hyphens, with dots between)"
        );
        Ok(Self(name))
    }
}

/// For a table in which `a` and `A` would otherwise quietly become one entry.
pub(super) fn distinct_names<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<BTreeMap<DnsName, T>, D::Error> {
    deserializer.deserialize_map(Distinct(BTreeMap::new()))
}

struct Distinct<T>(BTreeMap<DnsName, T>);

impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Distinct<T> {
    type Value = BTreeMap<DnsName, T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a table")
    }

    fn visit_map<A: de::MapAccess<'de>>(mut self, mut table: A) -> Result<Self::Value, A::Error> {
        while let Some(name) = table.next_key::<DnsName>()? {
            if self.0.insert(name.clone(), table.next_value()?).is_some() {
                return Err(de::Error::custom(format!(
                    "`{name}` is there twice, in other letter case"
                )));
            }
        }
        Ok(self.0)
    }
}

impl fmt::Display for DnsName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String", into = "String")]
pub enum Host {
    Address(Ipv4Addr),
    Name(DnsName),
}

impl FromStr for Host {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        // A mistyped address would otherwise pass for a name.
        let host = if text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
            text.parse().ok().map(Self::Address)
        } else {
            text.parse().ok().map(Self::Name)
        };
        host.with_context(|| format!("`{text}` is neither an IPv4 address nor a DNS name"))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

/// Where clients reach the API: `HOST` or `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String", into = "String")]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((host, port)) = text.trim().split_once(':') else {
            return Ok(Self { host: text.parse()?, port: API_PORT });
        };
        let port = port.parse::<NonZeroU16>().ok();
        let port = port.with_context(|| format!("`{text}` is not HOST or HOST:PORT"))?;
        Ok(Self { host: host.parse()?, port: port.get() })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_are_normalised() {
        let normal = |text: &str| text.parse::<Endpoint>().unwrap().to_string();
        assert_eq!(normal(" API.Example.org "), "api.example.org:6443");
        assert_eq!(normal("192.0.2.1:443"), "192.0.2.1:443");
    }

    #[test]
    fn what_is_not_a_host_is_refused() {
        for text in ["", "192.0.2.256", "192.0.2", "a b", "a\nb", "-a", "a..b", "::1", "https://a"]
        {
            assert!(text.parse::<Endpoint>().is_err(), "{text:?}");
        }
    }
}
