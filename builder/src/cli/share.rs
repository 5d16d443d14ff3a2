//! `kimg bundle`, `kimg push` and `kimg store push`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use indicatif::DecimalBytes;

use super::Report;
use super::build::RecipeArgs;
use crate::build::{Pushed, Tally};
use crate::digest::Digest;
use crate::problem::Problem;
use crate::progress;
use crate::recipe::Repository;
use crate::site::Site;

#[derive(clap::Args)]
pub struct BundleArgs {
    #[command(flatten)]
    recipe: RecipeArgs,
    /// Write the bundle here [default: NAME.bundle]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn bundle(args: BundleArgs) -> Result<()> {
    let mut project = args.recipe.open()?;
    let file = args.output.unwrap_or_else(|| format!("{}.bundle", project.recipe.name).into());
    project.bundle(&file)?;
    progress::note(format_args!("its SHA-256 is {}", Digest::of_file(&file)?));
    println!("{}", file.display());
    Ok(())
}

#[derive(clap::Args)]
#[command(allow_missing_positional = true)]
pub struct PushArgs {
    #[command(flatten)]
    recipe: RecipeArgs,
    /// Where to, like registry.example/node:1
    #[arg(value_parser = Repository::with_tag)]
    image: (Repository, String),
    /// Mount layers from this repository of the same registry, where it has them
    #[arg(long, value_name = "REPOSITORY")]
    from: Option<Repository>,
    /// Build the image into this folder
    #[arg(short, long, default_value = "out", value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    report: Report,
}

pub fn push(PushArgs { recipe, image, from, output, report }: PushArgs) -> Result<()> {
    if let Some(from) = from.as_ref().filter(|from| from.host != image.0.host) {
        let problem = Problem::new(format!("{from} is not on {}", image.0.host));
        bail!(problem.hint("layers are mounted only within one registry; leave out --from"));
    }
    show(&recipe.open()?.push_image(&output, &image, from.as_ref())?, &report)
}

#[derive(clap::Args)]
pub struct StorePushArgs {
    #[command(flatten)]
    recipe: RecipeArgs,
    /// The cache [default: `cache` in kimg's config]
    #[arg(long, value_name = "REPOSITORY")]
    to: Option<Repository>,
    #[command(flatten)]
    report: Report,
}

pub fn push_store(StorePushArgs { recipe, to, report }: StorePushArgs) -> Result<()> {
    let hint = "give --to, or set `cache = \"registry.example/kimg-cache\"` in kimg's config";
    let cache = to.or(Site::load()?.cache).context(Problem::new("there is no cache").hint(hint))?;
    show(&recipe.open()?.push_downloads(&cache)?, &report)
}

fn show(pushed: &Pushed, report: &Report) -> Result<()> {
    let [uploaded, mounted, present] = [&pushed.uploaded, &pushed.mounted, &pushed.present]
        .map(|Tally { blobs, bytes }| format!("{blobs} ({})", DecimalBytes(*bytes)));
    progress::note(format_args!(
        "blobs: {uploaded} uploaded, {mounted} mounted, {present} present"
    ));
    report.print(pushed, [&pushed.reference])
}
