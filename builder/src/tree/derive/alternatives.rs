//! Debian's alternatives: of the programs that offer a name, the highest priority gets it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use anyhow::Result;

use crate::tree::{Inode, Tree};

pub struct Alternative {
    main: Link,
    priority: i32,
    followers: Vec<Link>,
}

struct Link {
    path: String,
    name: String,
    target: String,
}

impl Alternative {
    /// Reads a call of `update-alternatives --install` that uses no variable.
    pub fn parse(words: &[&str]) -> Option<Self> {
        let words = words.strip_suffix(&["||", "true"]).unwrap_or(words);
        let words: Vec<_> = words.iter().copied().filter(|word| *word != "--quiet").collect();
        let ["update-alternatives", "--install", path, name, target, priority, rest @ ..] =
            &words[..]
        else {
            return None;
        };
        let link = |path: &str, name: &str, target: &str| {
            let link = Link { path: path.into(), name: name.into(), target: target.into() };
            (![path, name, target].concat().contains(['$', '`'])).then_some(link)
        };
        let followers = rest.chunks(4).map(|follower| match follower {
            ["--slave", path, name, target] => link(path, name, target),
            _ => None,
        });
        let (priority, followers) = (priority.parse().ok()?, followers.collect::<Option<_>>()?);
        Some(Self { main: link(path, name, target)?, priority, followers })
    }
}

pub fn install<'a>(tree: &mut Tree, all: impl Iterator<Item = &'a Alternative>) -> Result<()> {
    let mut groups: BTreeMap<&str, BTreeMap<&str, &Alternative>> = BTreeMap::new();
    for offer in all.filter(|offer| tree.follow(&offer.main.target).is_some()) {
        groups.entry(&offer.main.name).or_default().insert(&offer.main.target, offer);
    }
    for (name, offers) in groups {
        let offers: Vec<_> = offers.into_values().collect();
        let best = offers.iter().rev().max_by_key(|offer| offer.priority).expect("it has an offer");
        for Link { path, name, target } in [&best.main].into_iter().chain(&best.followers) {
            if tree.follow(target).is_some() {
                let choice = format!("/etc/alternatives/{name}");
                tree.put_derived(&choice, Inode::symlink(target), "alternatives")?;
                tree.put_derived(path, Inode::symlink(choice), "alternatives")?;
            }
        }
        let record = Inode::file(record(&best.main.path, &offers)?)?;
        tree.put_derived(&format!("/var/lib/dpkg/alternatives/{name}"), record, "alternatives")?;
    }
    Ok(())
}

/// What `update-alternatives` needs to switch between `offers` on a node.
fn record(path: &str, offers: &[&Alternative]) -> Result<String> {
    let followers = offers.iter().flat_map(|offer| &offer.followers);
    let followers: BTreeSet<_> = followers.map(|link| (&link.name, &link.path)).collect();
    let mut text = format!("auto\n{path}\n");
    followers.iter().try_for_each(|(name, path)| writeln!(text, "{name}\n{path}"))?;
    writeln!(text)?;
    for offer in offers {
        writeln!(text, "{}\n{}", offer.main.target, offer.priority)?;
        for (name, _) in &followers {
            let own = offer.followers.iter().find(|link| link.name == **name);
            writeln!(text, "{}", own.map_or("", |link| &link.target))?;
        }
    }
    Ok(text + "\n")
}
