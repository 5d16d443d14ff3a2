//! The files that kimg carries: `agent`, and those of `recipes/` and `images/`.

use crate::digest::Digest;

pub const PREFIX: &str = "kimg:";
pub const AGENT: &str = "agent";

static FILES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/builtins.rs"));

pub fn file(name: &str) -> Option<&'static [u8]> {
    FILES.iter().find(|(path, _)| *path == name).map(|(_, bytes)| *bytes)
}

/// The file `name`, or the files in that folder, each with the rest of its path.
pub fn under(name: &str) -> impl Iterator<Item = (&'static str, &'static [u8])> {
    FILES.iter().filter_map(move |(path, bytes)| {
        let rest = path.strip_prefix(name)?;
        (rest.is_empty() || rest.starts_with('/')).then_some((rest, *bytes))
    })
}

pub fn recipe_names() -> impl Iterator<Item = &'static str> {
    under("recipes").filter_map(|(path, _)| path.strip_circumfix('/', ".toml"))
}

pub fn agent_digest() -> Digest {
    env!("KIMG_AGENT_SHA256").parse().expect("the build script gives a digest")
}
