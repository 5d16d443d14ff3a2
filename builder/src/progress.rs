//! What a command says on stderr while it works: bars on a terminal, plain lines elsewhere.

use std::fmt::Display;
use std::sync::LazyLock;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use crate::problem::without_credentials;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub fn note(message: impl Display) {
    BARS.suspend(|| eprintln!("{}", without_credentials(&message.to_string())));
}

/// A bar that counts bytes, and goes away when dropped.
pub fn bar(label: impl Into<String>, total: u64) -> ProgressBar {
    let label = without_credentials(&label.into());
    if BARS.is_hidden() {
        note(&label);
    }
    let template = "{wide_msg} [{bar:24}] {decimal_bytes:>10} of {decimal_total_bytes:<10}";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = ProgressBar::new(total).with_style(style.progress_chars("=> ")).with_message(label);
    BARS.add(bar.with_finish(ProgressFinish::AndClear))
}
