//! `kimg build`, and its first two steps alone.

use std::path::PathBuf;

use anyhow::Result;

use super::Report;
use crate::build::{Policy, Project};
use crate::recipe::Format;
use crate::source::Locking;

#[derive(clap::Args)]
pub struct RecipeArgs {
    /// A recipe file, or a built-in one like kimg:lab
    #[arg(default_value = "recipe.toml")]
    recipe: PathBuf,
    /// Fail rather than change the lock
    #[arg(long)]
    locked: bool,
    /// Fail rather than use the network
    #[arg(long)]
    offline: bool,
}

impl RecipeArgs {
    pub fn open(&self) -> Result<Project> {
        let locking = if self.locked { Locking::Frozen } else { Locking::AsNeeded };
        Project::open(&self.recipe, Policy { locking, offline: self.offline })
    }
}

#[derive(clap::Args)]
pub struct BuildArgs {
    #[command(flatten)]
    recipe: RecipeArgs,
    /// Write the outputs here
    #[arg(short, long, default_value = "out", value_name = "DIR")]
    output: PathBuf,
    /// Write these formats in place of the recipe's
    #[arg(long, value_delimiter = ',')]
    format: Vec<Format>,
    #[command(flatten)]
    report: Report,
}

pub fn build(args: BuildArgs) -> Result<()> {
    let mut project = args.recipe.open()?;
    let formats = match args.format.is_empty() {
        true => project.recipe.formats.clone(),
        false => args.format.into_iter().collect(),
    };
    let outputs = project.build(&formats, &args.output)?;
    args.report
        .print(&outputs, outputs.iter().map(|it| args.output.join(&it.name).display().to_string()))
}

#[derive(clap::Args)]
pub struct LockArgs {
    /// A recipe file, or a built-in one like kimg:lab
    #[arg(default_value = "recipe.toml")]
    recipe: PathBuf,
    /// Move all pins to the newest, or only that of one package, URL or step
    #[arg(long, value_name = "NAME")]
    update: Option<Option<String>>,
}

pub fn lock(args: LockArgs) -> Result<()> {
    let locking = match args.update {
        None => Locking::AsNeeded,
        Some(None) => Locking::UpdateAll,
        Some(Some(name)) => Locking::Update(name),
    };
    take_steps(&mut Project::open(&args.recipe, Policy { locking, offline: false })?)
}

#[derive(clap::Args)]
pub struct FetchArgs {
    #[command(flatten)]
    recipe: RecipeArgs,
}

pub fn fetch(args: FetchArgs) -> Result<()> {
    let mut project = args.recipe.open()?;
    project.fetch()?;
    take_steps(&mut project)
}

/// What a step changes is known only once it has run, in the tree.
fn take_steps(project: &mut Project) -> Result<()> {
    if project.recipe.has_steps() {
        project.with_assembly(&project.listings(None)?, |_, _| Ok(()))?;
    }
    Ok(())
}
