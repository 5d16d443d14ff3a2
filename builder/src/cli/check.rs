//! `kimg check`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, to_value};
use toml::de::DeTable;

use super::Report;
use crate::cluster::{self, user_data};
use crate::recipe::Recipe;
use crate::toml_file;
use crate::unpack::local::Listings;

#[derive(clap::Args)]
pub struct Args {
    /// A recipe, a cluster file or user-data
    file: PathBuf,
    #[command(flatten)]
    report: Report,
}

pub fn run(Args { file, report }: Args) -> Result<()> {
    let (kind, meaning) = meaning(&file)?;
    report.print(&meaning, [format!("{} is {kind}", file.display())])
}

fn meaning(file: &Path) -> Result<(&'static str, Value)> {
    let text = if file.is_file() { toml_file::read(file)?.text.clone() } else { String::new() };
    let is_yaml = file.extension().is_some_and(|it| it == "yaml" || it == "yml");
    if is_yaml || user_data::is_cloud_config(text.as_bytes()) {
        return Ok(("valid user-data", user_data::meaning(&user_data::read(file)?)?));
    }
    let (table, _errors_are_reported_below) = DeTable::parse_recoverable(&text);
    if table.get_ref().keys().any(|key| key.get_ref().to_lowercase().starts_with("control")) {
        return Ok(("a valid cluster file", to_value(cluster::file::read(file)?)?));
    }
    let recipe = Recipe::load(file)?;
    Listings::of(&recipe, &[])?;
    Ok(("a valid recipe", to_value(&recipe.meaning)?))
}
