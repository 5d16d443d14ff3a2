//! `kimg diff`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::Report;
use crate::build::{LISTING, read_sums};
use crate::lock::{self, Lock};
use crate::problem::Problem;
use crate::tree::listing::Line;

#[derive(clap::Args)]
pub struct Args {
    /// A lock, or a build's output folder
    before: PathBuf,
    /// Another of the same kind
    after: PathBuf,
    #[command(flatten)]
    report: Report,
}

pub fn run(Args { before, after, report }: Args) -> Result<()> {
    let changes = match (fs_err::metadata(&before)?.is_dir(), fs_err::metadata(&after)?.is_dir()) {
        (false, false) => Lock::read(&before)?.changes_to(&Lock::read(&after)?),
        (true, true) => {
            let (before, after) =
                rayon::join(|| describe_build(&before), || describe_build(&after));
            lock::changes(&before?, &after?)
        }
        _ => bail!(
            Problem::new("a lock cannot be compared with a build")
                .hint("give two locks, or two output folders")
        ),
    };
    report.print(&changes, &changes)
}

/// Each path of the image, and each output: some changes, like a kernel argument, are in no path.
fn describe_build(folder: &Path) -> Result<BTreeMap<String, String>> {
    let read = || {
        let mut described = BTreeMap::new();
        for (name, sha256) in read_sums(folder)? {
            if !name.ends_with(LISTING) {
                described.insert(name, sha256.short());
                continue;
            }
            for line in fs_err::read_to_string(folder.join(name))?.lines() {
                let Line { path, facts, .. } = serde_json::from_str(line)?;
                described.insert(path.to_string(), facts.to_string());
            }
        }
        anyhow::Ok(described)
    };
    let cause = format!("{} is not a build", folder.display());
    read().context(Problem::new(cause).hint("give a folder that `kimg build` wrote"))
}
