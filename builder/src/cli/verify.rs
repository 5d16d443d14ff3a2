//! `kimg verify`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::ValueEnum;
use rayon::prelude::*;
use serde::Serialize;

use super::Report;
use crate::build::{Output, Policy, Project, SUMS, read_sums};
use crate::digest::Digest;
use crate::lock::Locking;
use crate::problem::Problem;
use crate::recipe::Format;

#[derive(clap::Args)]
pub struct Args {
    /// A recipe file, or a built-in one like kimg:lab
    #[arg(default_value = "recipe.toml")]
    recipe: PathBuf,
    /// The folder of the build to compare with
    #[arg(short, long, default_value = "out", value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    report: Report,
}

#[derive(Serialize)]
struct Comparison {
    name: String,
    rebuilt: Digest,
    found: Option<Digest>,
    listed: Option<Digest>,
}

impl Comparison {
    fn flaw(&self) -> Option<&'static str> {
        match self.found {
            None => Some("missing"),
            Some(found) if found != self.rebuilt => Some("differs"),
            found => (found != self.listed).then_some("has another hash in SHA256SUMS"),
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    let mut project =
        Project::open(&args.recipe, Policy { locking: Locking::Frozen, offline: false })?;
    let sums = read_sums(&args.output).unwrap_or_default();
    let is_listed = |format: &Format| sums.contains_key(&format.file_name(&project.recipe.name));
    let formats: BTreeSet<_> = Format::value_variants().iter().copied().filter(is_listed).collect();
    if formats.is_empty() {
        let cause = format!(
            "{} lists no image of {}",
            args.output.join(SUMS).display(),
            project.recipe.name
        );
        bail!(Problem::new(cause).hint("build it first, or name its folder with -o"));
    }

    project.store = project.store.without_packs()?;
    let scratch = project.store.scratch_folder()?;
    let mut rebuilt = project.build(&formats, scratch.path())?;
    rebuilt.retain(|output| output.name != SUMS);
    let compare = |Output { name, sha256 }| {
        let (found, listed) =
            (Digest::of_file(&args.output.join(&name)).ok(), sums.get(&name).copied());
        Comparison { name, rebuilt: sha256, found, listed }
    };
    let comparisons: Vec<_> = rebuilt.into_par_iter().map(compare).collect();
    args.report.print(
        &comparisons,
        comparisons.iter().map(|it| format!("{}: {}", it.name, it.flaw().unwrap_or("identical"))),
    )?;
    if comparisons.iter().any(|it| it.flaw().is_some()) {
        let hint = "build into another folder, and `kimg diff` the two";
        bail!(
            Problem::new(format!("{} is not what the recipe builds", args.output.display()))
                .hint(hint)
        );
    }
    Ok(())
}
