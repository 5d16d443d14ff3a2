use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    kimg::cli::Cli::parse().run().unwrap_or_else(|error| {
        eprintln!("{}", kimg::problem::render(&error));
        ExitCode::FAILURE
    })
}
