//! `kimg store`.

use anyhow::{Result, bail};
use indicatif::DecimalBytes;

use super::{Report, share};
use crate::problem::Problem;
use crate::site;
use crate::store::Store;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Remove what no existing lock pins, and no recipe's last build used
    Gc(GcArgs),
    /// Read every entry, and remove the damaged ones
    Check(Report),
    /// Send a recipe's downloads to a cache in a registry
    Push(share::StorePushArgs),
}

#[derive(clap::Args)]
pub struct GcArgs {
    /// Remove everything
    #[arg(long)]
    all: bool,
    /// Only say what would be removed
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    report: Report,
}

pub fn run(command: Command) -> Result<()> {
    let store = || Store::open(&site::store_folder()?);
    match command {
        Command::Push(args) => share::push_store(args),
        Command::Gc(GcArgs { all, dry_run, report }) => {
            let swept = store()?.collect(all, dry_run)?;
            let verb = if dry_run { "would free" } else { "freed" };
            let freed = DecimalBytes(swept.removed_bytes);
            report.print(&swept, [format!("{verb} {freed}; {} entries stay", swept.kept)])
        }
        Command::Check(report) => {
            let swept = store()?.remove_damaged()?;
            let damaged = swept.removed.iter().map(|path| format!("damaged: {}", path.display()));
            report.print(&swept, damaged.chain([format!("{} entries are whole", swept.kept)]))?;
            if !swept.removed.is_empty() {
                let hint = "`kimg fetch` or the next build replaces them; check the disk too";
                bail!(Problem::new("damaged entries were found, and removed").hint(hint));
            }
            Ok(())
        }
    }
}
