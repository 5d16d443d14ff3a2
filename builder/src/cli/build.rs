//! `kimg build`, and its first two steps alone.

use std::path::PathBuf;

use anyhow::Result;

use super::Report;
use crate::build::{Policy, Project};
use crate::lock::Locking;
use crate::recipe::Format;

#[derive(clap::Args)]
pub struct RecipeArgs {
    /// A recipe file, or a built-in one like kimg:lab [default: recipe.toml, or the bundle's]
    recipe: Option<PathBuf>,
    /// Fail rather than change the lock
    #[arg(long)]
    locked: bool,
    /// Fail rather than use the network
    #[arg(long)]
    offline: bool,
    /// Take the inputs from this bundle, and use no network
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
}

impl RecipeArgs {
    pub fn open(&self) -> Result<Project> {
        let locking = if self.locked { Locking::Frozen } else { Locking::AsNeeded };
        let recipe = self.recipe.as_deref();
        if let Some(bundle) = &self.bundle {
            return Project::open_bundled(bundle, recipe, locking);
        }
        let policy = Policy { locking, offline: self.offline };
        Project::open(recipe.unwrap_or("recipe.toml".as_ref()), policy)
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
    /// Move all pins to the newest, or only that of one package, URL, image or step
    #[arg(long, value_name = "NAME")]
    update: Option<Option<String>>,
}

pub fn lock(args: LockArgs) -> Result<()> {
    let locking = match args.update {
        None => Locking::AsNeeded,
        Some(None) => Locking::UpdateAll,
        Some(Some(name)) => Locking::Update(name),
    };
    Project::open(&args.recipe, Policy { locking, offline: false })?.take_steps()
}

#[derive(clap::Args)]
pub struct FetchArgs {
    #[command(flatten)]
    recipe: RecipeArgs,
}

pub fn fetch(args: FetchArgs) -> Result<()> {
    args.recipe.open()?.complete()
}
