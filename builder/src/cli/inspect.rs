//! `kimg inspect`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use anyhow::{Result, bail};
use indicatif::DecimalBytes;
use serde::Serialize;

use super::Report;
use super::build::RecipeArgs;
use crate::problem::{Problem, suggestion};
use crate::tree::Tree;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    recipe: RecipeArgs,
    /// Show this path, and all that it holds
    path: Option<String>,
    #[command(flatten)]
    report: Report,
}

#[derive(Default, Serialize)]
struct Share<'a> {
    input: &'a str,
    paths: usize,
    size: u64,
    /// Equal contents count once, as in the disk.
    compressed: u64,
}

pub fn run(args: Args) -> Result<()> {
    let mut project = args.recipe.open()?;
    project.with_assembly(&project.listings(None)?, |_, assembly| match &args.path {
        Some(path) => show_path(&assembly.root, path, &args.report),
        None => show_shares(&assembly.root, &args.report),
    })
}

fn show_path(tree: &Tree, path: &str, report: &Report) -> Result<()> {
    let path = tree.locate(path)?;
    let lines: Vec<_> = tree.listing().filter(|line| line.path.is_within(&path)).collect();
    if lines.is_empty() {
        let hint =
            suggestion(&path, tree.iter().map(|(path, _)| &**path), "give / to list every path");
        bail!(Problem::new(format!("the image has no {path}")).hint(hint));
    }
    let text = lines.iter().map(|line| {
        let place = tree.get(&line.path).and_then(|node| node.supplier.place.as_ref());
        let place = place.map(|place| format!(" at {place}")).unwrap_or_default();
        format!("{}  {}  from {}{place}", line.path, line.facts, line.from)
    });
    report.print(&lines, text)
}

fn show_shares(tree: &Tree, report: &Report) -> Result<()> {
    let (mut shares, mut counted) = (BTreeMap::new(), HashSet::new());
    let mut total = Share { input: "total", ..Share::default() };
    for (_, node) in tree.iter() {
        let input = node.supplier.name.as_str();
        let is_new = node.content().is_some_and(|content| counted.insert(content.digest()));
        for share in
            [shares.entry(input).or_insert(Share { input, ..Share::default() }), &mut total]
        {
            share.paths += 1;
            share.size += node.content().map_or(0, |content| content.size());
            share.compressed += node.content().filter(|_| is_new).map_or(0, |it| it.stored_size());
        }
    }
    let mut shares: Vec<_> = shares.into_values().collect();
    shares.sort_by_key(|share| Reverse(share.compressed));
    let rows = shares.iter().chain([&total]).map(|Share { input, paths, size, compressed }| {
        let [size, compressed] = [size, compressed].map(|bytes| DecimalBytes(*bytes).to_string());
        format!("{compressed:>10}  {size:>10}  {paths:>6}  {input}")
    });
    report.print(
        &shares,
        ["compressed        size   paths  input".to_owned()].into_iter().chain(rows),
    )
}
