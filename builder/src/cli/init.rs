//! `kimg init`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::problem::Problem;
use crate::recipe::{Recipe, builtin};
use crate::{atomic, progress};

#[derive(clap::Args)]
pub struct Args {
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// The built-in recipe to extend
    #[arg(long, default_value = "lab", value_name = "BUILTIN")]
    from: String,
}

const RECIPE: &str = r#"name = "node"
extends = ["BUILTIN"]

# [debian]
# packages = ["nfs-common"]

# [[file]]
# path = "/etc/motd"
# text = "Built by kimg\n"
"#;

const CLUSTER: &str = r#"name = "cluster"
control_plane = ["10.0.0.11"] # the control plane's address or DNS name
"#;

pub fn run(Args { dir, from }: Args) -> Result<()> {
    let from = format!("{}{}", builtin::PREFIX, from.trim_start_matches(builtin::PREFIX));
    Recipe::load(Path::new(&from))?;
    let files =
        [("recipe.toml", RECIPE.replace("BUILTIN", &from)), ("cluster.toml", CLUSTER.to_owned())];
    let files = files.map(|(name, text)| (dir.join(name), text));
    if let Some((path, _)) = files.iter().find(|(path, _)| path.symlink_metadata().is_ok()) {
        let hint = "name another folder, or move the file away";
        bail!(Problem::new(format!("{} already exists", path.display())).hint(hint));
    }
    fs_err::create_dir_all(&dir)?;
    for (path, text) in &files {
        atomic::write(path, text.as_bytes())?;
        println!("{}", path.display());
    }
    progress::note(format_args!("next: kimg build {}", files[0].0.display()));
    Ok(())
}
