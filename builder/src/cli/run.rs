//! `kimg run`, as far as building what it boots.

use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::build::Bootable;
use crate::problem::Problem;
use crate::run::{self, Args, Image};

pub fn run(args: &Args) -> Result<ExitCode> {
    if !args.container {
        let disk = Bootable::disk(&args.recipe)?;
        return run::run(args, &Image::Disk { raw: disk.image(), kubectl: disk.kubectl() });
    }
    if !nix::unistd::geteuid().is_root() {
        let hint = "run it with sudo, or leave out --container to boot under QEMU";
        bail!(Problem::new("a container node needs root").hint(hint));
    }
    let root = Bootable::root_folder(&args.recipe)?;
    run::run(args, &Image::Root(root.image()))
}
