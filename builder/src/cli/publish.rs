//! `kimg publish`, as far as building what it sends.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::build::RecipeArgs;
use crate::publish::Built;
use crate::publish::aws::{self, Aws};
use crate::publish::gce::{self, Gce};
use crate::recipe::Format;
use crate::site::Site;

#[derive(clap::Subcommand)]
pub enum Command {
    /// As an AMI
    Aws {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        cloud: aws::Args,
    },
    /// As an image of Compute Engine
    Gce {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        cloud: gce::Args,
    },
}

#[derive(clap::Args)]
pub struct Source {
    #[command(flatten)]
    recipe: RecipeArgs,
    /// Build the image into this folder
    #[arg(short, long, default_value = "out", value_name = "DIR")]
    output: PathBuf,
}

impl Source {
    fn build(&self, format: Format) -> Result<Built> {
        let mut project = self.recipe.open()?;
        let outputs = project.build(&BTreeSet::from([format]), &self.output)?;
        let name = format.file_name(&project.recipe.name);
        let output =
            outputs.iter().find(|it| it.name == name).context("the build lacks its image")?;
        Built::open(&project.recipe, &self.output.join(name), &output.sha256)
    }
}

pub fn run(command: Command) -> Result<()> {
    let web = Site::load()?.web();
    let id = match command {
        Command::Aws { source, cloud } => {
            Aws::connect(cloud, &web)?.publish(&source.build(Format::Raw)?)
        }
        Command::Gce { source, cloud } => {
            Gce::connect(cloud, &web)?.publish(&source.build(Format::Gce)?)
        }
    };
    println!("{}", id?);
    Ok(())
}
