//! The command line. Data goes to stdout, and progress to stderr.

mod build;
mod check;
mod describe;
mod diff;
mod init;
mod inspect;
mod publish;
mod run;
mod serve;
mod share;
mod store;
mod verify;

use std::fmt::Display;
use std::io::Write;
use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::Serialize;

use crate::tree::step::sandbox;
use crate::{cluster, problem};

/// Builds reproducible Kubernetes node images
#[derive(Parser)]
#[command(name = "kimg", bin_name = "kimg", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Use this many processors [default: all]
    #[arg(short, long, global = true, value_name = "N")]
    jobs: Option<NonZero<usize>>,
}

#[derive(Subcommand)]
enum Command {
    /// Write a short recipe.toml and cluster.toml to start from
    Init(init::Args),
    /// Lock if needed, fetch what the store lacks, and write the images
    Build(build::BuildArgs),
    /// Pin every outside input of a recipe
    Lock(build::LockArgs),
    /// Put every pinned input into the store
    Fetch(build::FetchArgs),
    /// Write one file with all that a build reads, to carry across an air gap
    Bundle(share::BundleArgs),
    /// Build the OCI image, and send a registry what it lacks of it
    Push(share::PushArgs),
    /// Build the disk, and make it an image in a cloud
    #[command(subcommand)]
    Publish(publish::Command),
    /// Rebuild from the locked downloads alone, and compare bytes
    Verify(verify::Args),
    /// Validate a recipe, a cluster or fleet file, or user-data
    Check(check::Args),
    /// Show an image's size by input, or who supplied a path
    Inspect(inspect::Args),
    /// Show what changed between two locks or two builds
    Diff(diff::Args),
    /// Boot a throw-away cluster, and run a command or a shell against it
    Run(crate::run::Args),
    /// Netboot the hosts of a cluster file, and install them
    Serve(serve::Args),
    /// Set up a cluster, and look after it: status, upgrades, backups and keys
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Look after the store
    #[command(subcommand)]
    Store(store::Command),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command
    Man { folder: PathBuf },
    /// Print a file's JSON Schema, for editors
    Schema { kind: describe::FileKind },
    #[command(hide = true)]
    Sandbox(sandbox::Args),
}

pub fn main() -> ExitCode {
    Cli::parse().run().unwrap_or_else(|error| {
        eprintln!("{}", problem::render(&error));
        ExitCode::FAILURE
    })
}

impl Cli {
    fn run(self) -> Result<ExitCode> {
        if let Some(jobs) = self.jobs {
            rayon::ThreadPoolBuilder::new().num_threads(jobs.get()).build_global()?;
        }
        // A build keeps a file open for each input.
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

        match self.command {
            Command::Init(args) => init::run(args)?,
            Command::Build(args) => build::build(args)?,
            Command::Lock(args) => build::lock(args)?,
            Command::Fetch(args) => build::fetch(args)?,
            Command::Bundle(args) => share::bundle(args)?,
            Command::Push(args) => share::push(args)?,
            Command::Publish(command) => publish::run(command)?,
            Command::Verify(args) => verify::run(args)?,
            Command::Check(args) => check::run(args)?,
            Command::Inspect(args) => inspect::run(args)?,
            Command::Diff(args) => diff::run(args)?,
            Command::Run(args) => return run::run(&args),
            Command::Serve(args) => serve::run(args)?,
            Command::Cluster(command) => cluster::run(command)?,
            Command::Store(command) => store::run(command)?,
            Command::Completions { shell } => describe::completions(shell)?,
            Command::Man { folder } => describe::man(&folder)?,
            Command::Schema { kind } => describe::schema(kind)?,
            Command::Sandbox(args) => {
                return Ok(sandbox::main(args)?
                    .code()
                    .map_or(ExitCode::FAILURE, |it| (it as u8).into()));
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
struct Report {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Report {
    fn print(&self, data: &impl Serialize, lines: impl IntoIterator<Item: Display>) -> Result<()> {
        let mut stdout = std::io::stdout().lock();
        let printed = match self.json {
            true => writeln!(stdout, "{}", serde_json::to_string_pretty(data)?),
            false => lines.into_iter().try_for_each(|line| writeln!(stdout, "{line}")),
        };
        match printed {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
            printed => Ok(printed?),
        }
    }
}
