//! `kimg serve`, as far as building what it serves.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;

use super::build::RecipeArgs;
use crate::format::pxe;
use crate::recipe::Format;
use crate::serve;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    recipe: RecipeArgs,
    /// Build the image into this folder
    #[arg(short, long, default_value = "out", value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    serving: serve::Args,
}

pub fn run(Args { recipe, output, serving }: Args) -> Result<()> {
    let build = || {
        recipe.open()?.build(&BTreeSet::from([Format::Pxe]), &output)?;
        Ok(output.join(pxe::FOLDER))
    };
    match serve::run(serving, build)? {}
}
