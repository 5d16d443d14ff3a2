//! User-data: a `#cloud-config` whose `kimg:` key holds the node config.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::{DnsName, NodeConfig, redact};

pub const HEADER: &str = "#cloud-config";

/// EC2's limit, the smallest among the clouds.
pub const MAX_BYTES: usize = 16 << 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UserData {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hostname: Option<DnsName>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kimg: Option<NodeConfig>,
    /// The other cloud-config keys, on which the node does not act.
    #[serde(skip)]
    pub ignored: Vec<String>,
}

impl UserData {
    /// Errors give the line and the cause, and quote no secret.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = str::from_utf8(bytes).ok().context("it is not UTF-8 text")?;
        let text = text.trim_start_matches('\u{feff}');
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        ensure!(is_cloud_config(bytes), "line 1 is not `{HEADER}`");

        let explain = |error: yaml_serde::Error| anyhow!(redact(&error.to_string()));
        let keys: Option<BTreeMap<String, IgnoredAny>> =
            yaml_serde::from_str(text).map_err(explain)?;
        let Some(keys) = keys else { return Ok(Self::default()) };
        let mut user_data: Self = yaml_serde::from_str(text).map_err(explain)?;
        let is_ignored = |key: &String| !["hostname", "kimg"].contains(&key.as_str());
        user_data.ignored = keys.into_keys().filter(is_ignored).collect();

        if let Some(config) = &user_data.kimg {
            config.secrets.check().context("kimg.secrets")?;
            if let Err(invalid) = config.cluster.check() {
                bail!("kimg.cluster.{}: {}", invalid.path.join("."), invalid.cause);
            }
        }
        Ok(user_data)
    }

    pub fn render(&self) -> Result<String> {
        let text = format!("{HEADER}\n{}", yaml_serde::to_string(self)?);
        let size = text.len();
        ensure!(size < MAX_BYTES, "the user-data would take {size} bytes, over the 16 KiB allowed");
        Ok(text)
    }
}

/// Whether a file that starts with these bytes is meant as user-data.
pub fn is_cloud_config(start: &[u8]) -> bool {
    let start = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start();
    let first_word = start.split(u8::is_ascii_whitespace).next().unwrap_or_default();
    first_word.eq_ignore_ascii_case(HEADER.as_bytes())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use time::OffsetDateTime;

    use super::*;
    use crate::config::{Component, Flags, Role, Secrets, Settings, Version};

    fn sample() -> UserData {
        let secrets = Secrets::generate(OffsetDateTime::now_utc()).unwrap();
        let cluster = Settings::new("lab".parse().unwrap(), vec!["192.0.2.1".parse().unwrap()]);
        let (role, found_until) = (Role::ControlPlane, secrets.permit_end());
        let config = NodeConfig { version: Version, role, found_until, cluster, secrets };
        UserData { kimg: Some(config), ..UserData::default() }
    }

    fn error(text: &str) -> String {
        format!("{:#}", UserData::parse(text.as_bytes()).unwrap_err())
    }

    #[test]
    fn a_byte_order_mark_and_crlf_change_nothing() {
        let sample = sample();
        let saved = format!("\u{feff}{}", sample.render().unwrap().replace('\n', "\r\n"));
        assert_eq!(UserData::parse(saved.as_bytes()).unwrap(), sample);
    }

    #[test]
    fn other_keys_are_named() {
        let parsed = UserData::parse(b"#cloud-config\nhostname: A\npackages: [vim]\n").unwrap();
        assert_eq!(parsed.hostname.unwrap().as_str(), "a");
        assert_eq!(parsed.ignored, ["packages"]);
        assert_eq!(UserData::parse(b"#cloud-config\n").unwrap(), UserData::default());
    }

    #[test]
    fn a_newer_version_is_refused_as_such() {
        let newer = sample().render().unwrap().replace("version: 1", "version: 2\n  novelty: 1");
        assert!(error(&newer).contains("version 2 needs a newer kimg"), "{}", error(&newer));
        assert!(error("#!/bin/sh\n").contains("line 1"));
    }

    #[test]
    fn no_damage_to_a_line_gets_a_secret_quoted() {
        let text = sample().render().unwrap();
        let lines: Vec<_> = text.lines().collect();
        let words = text.split_once("secrets:").unwrap().1.split_whitespace();
        let secrets: Vec<_> = words.filter(|word| word.len() > 30).collect();
        let damages: [fn(&str) -> String; 5] = [
            |_| String::new(),
            |line| line.trim().into(),
            |line| format!("      {}: x", line.trim()),
            |line| line.replace(':', ""),
            |line| line.replace("|", "").replace("secret: ", "secret: x"),
        ];
        for index in 0..lines.len() {
            for damage in damages {
                let (before, after) = (lines[..index].join("\n"), lines[index + 1..].join("\n"));
                let damaged = format!("{before}\n{}\n{after}", damage(lines[index]));
                let said = match UserData::parse(damaged.as_bytes()) {
                    Ok(parsed) => parsed.ignored.join(" "),
                    Err(error) => format!("{error:#}"),
                };
                assert!(!secrets.iter().any(|secret| said.contains(secret)), "{said}");
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_flag_value_arrives_unchanged(value in "[^\0]{0,30}|true|no|~|0o7|1e3|[ \r\n#:%$\"']{1,9}") {
            let mut sent = sample();
            let flags = Flags([("x".into(), value)].into());
            sent.kimg.as_mut().unwrap().cluster.flags.insert(Component::Kubelet, flags);
            prop_assert_eq!(UserData::parse(sent.render().unwrap().as_bytes()).unwrap(), sent);
        }
    }
}
