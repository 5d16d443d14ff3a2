//! Times kimg beside mkosi and the boot floor, in one run. `scripts/bench` starts it.
//!
//! Arguments choose among the names of the parts below.

mod boot;
mod build;
mod commands;
mod images;
mod metal;
mod mkosi;
mod operations;
mod scale;
mod upgrade;

use std::time::Instant;

use kimg_tests::project::Project;

/// The lab image, with one local file to edit.
const RECIPE: &str = "extends = ['kimg:lab']\nfile = [{ path = '/etc/edited', source = 'edited' }]";

fn main() {
    let chosen: Vec<_> = std::env::args().skip(1).collect();
    let project = Project::new(RECIPE);
    project.write("edited", "0");
    project.run("fetch");
    heading(["Work", "kimg", "Beside", "Ratio", "Target"]);
    let parts: [(_, fn(&Project)); _] = [
        ("build", build::speed),
        ("memory", build::memory),
        ("boot", boot::speed),
        ("cluster", boot::clusters),
        ("upgrade", upgrade::speed),
        ("formats", metal::formats),
        ("serve", metal::serve),
        ("fetch", images::fetch),
        ("ballast", images::ballast),
        ("commands", commands::on_three_recipes),
        ("delivery", commands::delivering),
        ("operations", operations::speed),
        ("workers", scale::real_workers),
        ("simulated", scale::simulated_workers),
    ];
    for (name, part) in parts {
        if chosen.is_empty() || chosen.iter().any(|chosen| chosen == name) {
            part(&project);
        }
    }
}

fn heading<const N: usize>(cells: [&str; N]) {
    println!("\n| {} |\n{}|", cells.join(" | "), "|---".repeat(N));
}

fn row<const N: usize>(cells: [&str; N]) {
    println!("| {} |", cells.join(" | "));
}

fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    // Or what came before would be written back on this work's time.
    kimg_tests::shell("/".as_ref(), "sync");
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
