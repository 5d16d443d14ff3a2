//! `kimg check`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kimg_firstboot::config::network::Network;
use kimg_firstboot::config::user_data::{UserData, is_user_data};
use kimg_firstboot::config::{Refusal, Settings};
use serde_json::{Value, to_value};

use super::Report;
use crate::cluster::fleet::Fleet;
use crate::cluster::{self, user_data};
use crate::problem::Problem;
use crate::recipe::Recipe;
use crate::toml_file::{self, has_key};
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
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_toml = name.ends_with(".toml");
    if !is_toml
        && (is_user_data(&bytes) || !name.starts_with("network") && suggests_user_data(&name))
    {
        let hint = "add that line; if it is a network config, start its name with `network`";
        let unheaded = |error: anyhow::Error| match is_user_data(&bytes) {
            true => error,
            false => Problem::new(error.to_string()).hint(hint).into(),
        };
        let user_data = user_data::parse(file, &bytes).map_err(unheaded)?;
        note(&user_data.refused);
        return Ok(("valid user-data", user_data::meaning(&user_data)?));
    }
    if !is_toml && file.is_file() && name.starts_with("network") {
        let network = Network::parse(&bytes).with_context(|| file.display().to_string())?;
        note(&network.refused);
        return Ok(("a valid network config", to_value(network.networkd_files())?));
    }
    if let Some(fleet) = file.is_file().then(|| Fleet::at(file)).transpose()?.flatten() {
        let all = (0..fleet.members.len()).map(|it| meaning_of_cluster(&fleet.settings(it)));
        return Ok(("a valid fleet file", all.collect::<Result<_>>()?));
    }
    if file.is_file() && (name == "cluster.toml" || has_key(&*toml_file::read(file)?, "control")) {
        return Ok(("a valid cluster file", meaning_of_cluster(&cluster::file::read(file)?)?));
    }
    let recipe = Recipe::load(file)?;
    Listings::of(&recipe, &[])?;
    Ok(("a valid recipe", to_value(&recipe.meaning)?))
}

/// A cloud-config may hold secrets, which its meaning hides.
fn meaning_of_cluster(settings: &Settings) -> Result<Value> {
    note(&settings.refusals());
    let mut meaning = to_value(settings)?;
    let pools = settings.pools.keys().map(|name| format!("/pools/{name}"));
    let hosts = settings.hosts.keys().map(|name| format!("/hosts/{name}"));
    for owner in pools.chain(hosts).chain([String::new()]) {
        if let Some(config) = meaning.pointer_mut(&format!("{owner}/cloud_config"))
            && let Some(text) = config.as_str()
        {
            *config = user_data::meaning(&UserData::parse(text.as_bytes())?)?;
        }
    }
    Ok(meaning)
}

fn suggests_user_data(name: &str) -> bool {
    name.ends_with(".yaml") || name.ends_with(".yml") || name.replace('_', "-") == "user-data"
}

fn note(refused: &[Refusal]) {
    refused.iter().for_each(|refusal| eprintln!("note: {refusal}"));
}
