//! A root shell on the console of a node with no usable metadata, if its image has the unit.

use std::path::Path;

use anyhow::Result;

use crate::step::Step;
use crate::system::{self, PRIVATE};

const UNIT: &str = "kimg-shell.service";
const IS_OPEN: &str = "/run/kimg/shell-is-open";

pub fn open(step: &Step) {
    if !Path::new("/usr/lib/systemd/system").join(UNIT).exists() || Path::new(IS_OPEN).exists() {
        return;
    }
    match system::write(IS_OPEN, "", PRIVATE)
        .and_then(|()| system::run("systemctl", &["start", UNIT]))
    {
        Ok(_) => step.note("a root shell is open on the console until there is usable metadata"),
        Err(error) => step.note(&format!("cannot open a shell: {error:#}")),
    }
}

pub fn close() -> Result<()> {
    if Path::new(IS_OPEN).exists() {
        system::run("systemctl", &["stop", UNIT])?;
        system::run("systemctl", &["start", "--no-block", "getty.target"])?;
        fs_err::remove_file(IS_OPEN)?;
    }
    Ok(())
}
