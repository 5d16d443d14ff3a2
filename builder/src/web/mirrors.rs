//! The site's stand-ins for URLs and registries. They change where bytes come from, never which.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use url::Url;

use super::retry::GaveUp;
use crate::progress;
use crate::recipe::Repository;

#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, Written>")]
pub struct Mirrors(BTreeMap<String, Vec<StandIn>>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "a mirror is an address in quotes, or a list of them")]
enum Written {
    One(String),
    InOrder(Vec<String>),
}

#[derive(Debug)]
struct StandIn {
    prefix: String,
    /// Then it is asked last, so that each download does not wait for it anew.
    is_down: AtomicBool,
}

impl TryFrom<BTreeMap<String, Written>> for Mirrors {
    type Error = anyhow::Error;

    fn try_from(table: BTreeMap<String, Written>) -> Result<Self> {
        let mut mirrors = BTreeMap::new();
        for (origin, written) in table {
            let prefixes = match written {
                Written::One(prefix) => vec![prefix],
                Written::InOrder(prefixes) => prefixes,
            };
            ensure!(!prefixes.is_empty(), "{origin:?} has an empty list of mirrors");
            let tidy = if origin.contains("://") { url_prefix } else { repository_prefix };
            let stand_in = |prefix: &String| {
                anyhow::Ok(StandIn { prefix: tidy(prefix)?, is_down: AtomicBool::default() })
            };
            let stand_ins = prefixes.iter().map(stand_in).collect::<Result<_>>()?;
            if mirrors.insert(tidy(&origin)?, stand_ins).is_some() {
                bail!("{origin:?} has mirrors twice");
            }
        }
        Ok(Self(mirrors))
    }
}

fn url_prefix(text: &str) -> Result<String> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.context("a URL and its mirrors start with https:// or http://")?;
    ensure!(url.query().or(url.fragment()).is_none(), "the start of a URL has no `?` or `#`");
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

fn repository_prefix(text: &str) -> Result<String> {
    let prefix = text.trim().trim_end_matches('/');
    let repository = format!("{prefix}/x").parse::<Repository>().ok().with_context(|| {
        "a registry and its mirrors are written like registry.example or registry.example/folder"
    })?;
    Ok(repository.to_string().strip_suffix("/x").unwrap_or(prefix).to_owned())
}

impl Mirrors {
    /// The address that is asked first for `address`.
    pub fn first(&self, address: &str) -> String {
        self.of(address).into_iter().next().map_or(address.to_owned(), |(_, first)| first)
    }

    /// Runs `attempt` on each stand-in until one works. An address without any stands for itself.
    pub fn try_each<T>(&self, address: &str, attempt: impl Fn(&str) -> Result<T>) -> Result<T> {
        let mut last_error = None;
        for (stand_in, address) in self.of(address) {
            last_error.iter().for_each(|error| progress::note(format_args!("{error:#}")));
            let error = match attempt(&address) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            stand_in.is_down.fetch_or(error.is::<GaveUp>(), Relaxed);
            last_error = Some(error.context(format!("at {}", without_login(&address))));
        }
        last_error.map_or_else(|| attempt(address), Err)
    }

    /// The longest origin that `address` starts with, in whole names, decides.
    fn of(&self, address: &str) -> Vec<(&StandIn, String)> {
        let matching = self.0.iter().rev().find_map(|(origin, stand_ins)| {
            let rest = address.strip_prefix(origin)?;
            (rest.is_empty() || rest.starts_with('/')).then_some((stand_ins, rest))
        });
        let Some((stand_ins, rest)) = matching else { return Vec::new() };
        let mut found: Vec<_> = stand_ins.iter().map(|it| (it, it.prefix.clone() + rest)).collect();
        found.sort_by_cached_key(|(stand_in, _)| stand_in.is_down.load(Relaxed));
        found
    }
}

fn without_login(address: &str) -> String {
    match Url::parse(address) {
        Ok(url) if url.has_host() => url.origin().ascii_serialization() + url.path(),
        _ => address.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_origin_in_whole_names_decides() {
        let mirrors: Mirrors = toml::from_str(
            "'https://A.example/' = 'http://m.test/a/'
            'https://a.example/deep' = ['http://m.test/deep', 'https://a.example/deep']
            'index.docker.io' = 'm.test:5000/hub'",
        )
        .unwrap();
        for (address, first) in [
            ("https://a.example/deeper?q", "http://m.test/a/deeper?q"),
            ("https://a.example/deep/x", "http://m.test/deep/x"),
            ("https://a.example.org/x", "https://a.example.org/x"),
            ("docker.io/library/app", "m.test:5000/hub/library/app"),
        ] {
            assert_eq!(mirrors.first(address), first);
        }
    }

    #[test]
    fn a_mirror_that_is_down_loses_its_turn_unlike_one_that_lacks_a_file() {
        let mirrors: Mirrors = toml::from_str("'a.test' = ['down.test', 'empty.test']").unwrap();
        let ask = |address: &str| -> Result<()> {
            let error = anyhow::anyhow!("no");
            Err(if address.starts_with("down") { error.context(GaveUp) } else { error })
        };
        mirrors.try_each("a.test/app", ask).unwrap_err();
        assert_eq!(mirrors.first("a.test/app"), "empty.test/app");
    }
}
