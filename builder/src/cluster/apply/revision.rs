//! The cluster file's `revision`, which tells an edit of the current file from an older copy.

use std::path::Path;

use anyhow::{Result, ensure};
use toml::de::DeTable;

use crate::atomic;
use crate::problem::Problem;

/// That which the file's settings are to have.
pub fn decide(of_file: u32, of_cluster: u32, is_same: bool) -> Result<u32> {
    if is_same || of_file > of_cluster {
        return Ok(of_file.max(of_cluster));
    }
    let stale =
        format!("this copy of the file is at revision {of_file}, and the cluster at {of_cluster}");
    let hint = format!(
        "get the copy that was last applied. To overrule it, set `revision = {of_cluster}`"
    );
    ensure!(of_file == of_cluster, Problem::new(stale).hint(hint));
    Ok(of_cluster + 1)
}

/// Changes nothing else in the file.
pub fn record(path: &Path, revision: u32) -> Result<()> {
    let text = with_revision(&fs_err::read_to_string(path)?, revision)?;
    atomic::write(&fs_err::canonicalize(path)?, text.as_bytes())
}

fn with_revision(text: &str, revision: u32) -> Result<String> {
    let (mark, body) = text.split_at(text.len() - text.trim_start_matches('\u{feff}').len());
    let (root, mut body) = (DeTable::parse(body)?, body.to_owned());
    let root = root.get_ref();
    if let Some(value) = root.get("revision") {
        body.replace_range(value.span(), &revision.to_string());
    } else {
        let first_key = root.keys().map(|key| key.span().start).min().unwrap_or_default();
        let end = if body.contains("\r\n") { "\r\n" } else { "\n" };
        body.insert_str(first_key, &format!("revision = {revision}{end}"));
    }
    Ok(format!("{mark}{body}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_copy_is_refused_unless_it_says_the_same() {
        let outcomes = [(3, false), (5, false), (2, true), (3, true), (2, false)];
        let outcomes = outcomes.map(|(of_file, is_same)| decide(of_file, 3, is_same).ok());
        assert_eq!(outcomes, [Some(4), Some(5), Some(3), Some(3), None]);
    }

    #[test]
    fn only_the_number_is_written() {
        let once =
            with_revision("\u{feff}# ours\r\nname = 'a'\r\n[pools.revision]\r\n", 9).unwrap();
        assert_eq!(once, "\u{feff}# ours\r\nrevision = 9\r\nname = 'a'\r\n[pools.revision]\r\n");
        assert_eq!(with_revision(&once, 10).unwrap(), once.replace('9', "10"));
    }
}
