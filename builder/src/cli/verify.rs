//! `kimg verify`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::ValueEnum;
use serde::Serialize;

use super::Report;
use crate::build::{Output, Policy, Project, SUMS};
use crate::digest::Digest;
use crate::problem::Problem;
use crate::recipe::Format;
use crate::source::Locking;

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
}

impl Comparison {
    fn verdict(&self) -> &'static str {
        match self.found {
            Some(found) if found == self.rebuilt => "identical",
            Some(_) => "differs",
            None => "missing",
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    let mut project =
        Project::open(&args.recipe, Policy { locking: Locking::Frozen, offline: false })?;
    let sums = fs_err::read_to_string(args.output.join(SUMS)).unwrap_or_default();
    let is_listed =
        |format: &Format| sums.contains(&format!("  {}{}\n", project.recipe.name, format.suffix()));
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
    let compare = |Output { name, sha256 }| Comparison {
        found: Digest::of_file(&args.output.join(&name)).ok(),
        rebuilt: sha256,
        name,
    };
    let comparisons: Vec<_> =
        project.build(&formats, scratch.path())?.into_iter().map(compare).collect();
    args.report.print(
        &comparisons,
        comparisons.iter().map(|it| format!("{}: {}", it.name, it.verdict())),
    )?;
    if comparisons.iter().any(|it| it.found != Some(it.rebuilt)) {
        let hint = "build into another folder, and `kimg diff` the two";
        bail!(
            Problem::new(format!("{} is not what the recipe builds", args.output.display()))
                .hint(hint)
        );
    }
    Ok(())
}
