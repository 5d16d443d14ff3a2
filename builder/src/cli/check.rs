//! `kimg check`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kimg_firstboot::config::Refusal;
use kimg_firstboot::config::network::Network;
use kimg_firstboot::config::user_data::is_user_data;
use serde_json::{Value, to_value};
use toml::de::DeTable;

use super::Report;
use crate::cluster::fleet::Fleet;
use crate::cluster::{self, user_data};
use crate::recipe::Recipe;
use crate::toml_file;
use crate::unpack::local::Listings;

#[derive(clap::Args)]
pub struct Args {
    /// A recipe, a cluster or fleet file, user-data, or a network config whose name starts with `network`
    file: PathBuf,
    #[command(flatten)]
    report: Report,
}

pub fn run(Args { file, report }: Args) -> Result<()> {
    let (kind, meaning) = meaning(&file)?;
    report.print(&meaning, [format!("{} is {kind}", file.display())])
}

fn meaning(file: &Path) -> Result<(&'static str, Value)> {
    let bytes = if file.is_file() { user_data::read(file)? } else { Vec::new() };
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let is_toml = name.ends_with(".toml");
    if !is_toml
        && (is_user_data(&bytes) || !name.starts_with("network") && suggests_user_data(&name))
    {
        let user_data = user_data::parse(file, &bytes)?;
        note(&user_data.refused);
        return Ok(("valid user-data", user_data::meaning(&user_data)?));
    }
    if !is_toml && file.is_file() && name.starts_with("network") {
        let network = Network::parse(&bytes).with_context(|| file.display().to_string())?;
        note(&network.refused);
        return Ok(("a valid network config", to_value(network.networkd_files())?));
    }
    let text = if file.is_file() { toml_file::read(file)?.text.clone() } else { String::new() };
    if let Some(fleet) = file.is_file().then(|| Fleet::at(file)).transpose()?.flatten() {
        let all: Vec<_> = (0..fleet.members.len()).map(|it| fleet.settings(it)).collect();
        return Ok(("a valid fleet file", to_value(all)?));
    }
    let (table, _errors_are_reported_below) = DeTable::parse_recoverable(&text);
    if table.get_ref().keys().any(|key| key.get_ref().to_lowercase().starts_with("control")) {
        return Ok(("a valid cluster file", to_value(cluster::file::read(file)?)?));
    }
    let recipe = Recipe::load(file)?;
    Listings::of(&recipe, &[])?;
    Ok(("a valid recipe", to_value(&recipe.meaning)?))
}

fn suggests_user_data(name: &str) -> bool {
    name.ends_with(".yaml") || name.ends_with(".yml") || name.replace('_', "-") == "user-data"
}

fn note(refused: &[Refusal]) {
    refused.iter().for_each(|refusal| eprintln!("note: {refusal}"));
}
