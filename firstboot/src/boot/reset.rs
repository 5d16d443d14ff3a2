//! Empties the node's state. That is done at a boot, when no data volume is mounted within it.

use std::path::Path;

use anyhow::Result;
use kimg_firstboot::layout::{CONTAINER_ESP, CONTAINER_SLOTS, STATE};

use super::state::MARKER;
use crate::metadata::INSTALLED_SETTING;
use crate::step::Step;
use crate::system::{self, PRIVATE};

const WANTED: &str = "/run/kimg/state/reset";

/// The request holds the one thing that outlasts it: where an installed disk finds its metadata.
pub fn request() -> Result<()> {
    let setting = system::read_if_present(INSTALLED_SETTING)?;
    system::write_durably(WANTED, setting.unwrap_or_default(), PRIVATE)
}

pub fn carry_out(step: &Step) -> Result<()> {
    let Some(setting) = system::read_if_present(WANTED)? else { return Ok(()) };
    step.note("emptying the state, as `kimg cluster reset` asked");
    let kept =
        [MARKER, "lost+found", "reset", CONTAINER_ESP, CONTAINER_SLOTS[0], CONTAINER_SLOTS[1]];
    for entry in fs_err::read_dir(STATE)? {
        let path = entry?.path();
        if !kept.iter().any(|name| path.ends_with(name)) {
            if path.is_dir() { fs_err::remove_dir_all(path) } else { fs_err::remove_file(path) }?;
        }
    }
    if !setting.is_empty() {
        system::write_durably(format!("{STATE}{INSTALLED_SETTING}"), setting, PRIVATE)?;
    }
    nix::unistd::syncfs(std::fs::File::open(Path::new(STATE))?)?;
    system::remove(WANTED)
}
