//! Runs a package manager.

use std::io;
use std::process::{Command, Output, Stdio};

use anyhow::{Result, bail};

use crate::problem::Problem;

pub fn run(command: &mut Command) -> Result<Output> {
    match command.env("LC_ALL", "C.UTF-8").stdin(Stdio::null()).output() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let program = command.get_program().display();
            let cause = format!("{program} is needed to lock and fetch this recipe");
            bail!(Problem::new(cause).hint(format!("install {program}, and put it on PATH")))
        }
        output => Ok(output?),
    }
}
