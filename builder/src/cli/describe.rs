//! `kimg completions`, `kimg man` and `kimg schema`.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use schemars::generate::SchemaSettings;

use super::Cli;
use crate::{cluster, recipe};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum FileKind {
    Recipe,
    Cluster,
    Fleet,
}

pub fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kimg", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

pub fn man(folder: &Path) -> Result<()> {
    fs_err::create_dir_all(folder)?;
    Ok(clap_mangen::generate_to(Cli::command(), folder)?)
}

pub fn schema(kind: FileKind) -> Result<()> {
    // Editors' TOML plug-ins know no later draft.
    let generator =
        SchemaSettings::draft07().with(|it| it.inline_subschemas = true).into_generator();
    let mut schema = match kind {
        FileKind::Recipe => generator.into_root_schema_for::<recipe::Written>(),
        FileKind::Cluster => generator.into_root_schema_for::<cluster::file::Settings>(),
        FileKind::Fleet => generator.into_root_schema_for::<cluster::fleet::Written>(),
    };
    schema.insert("title".into(), format!("kimg {kind:?}").to_lowercase().into());
    Ok(writeln!(std::io::stdout(), "{:#}", schema.to_value())?)
}
