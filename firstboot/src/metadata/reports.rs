//! Passes the console's lines on to `kimg serve`, if that is where the metadata comes from.

use std::sync::mpsc;

use crate::http::Url;
use crate::step;

pub fn send_to(url: Url) {
    // The boot never waits for the server, and lines that pile up are dropped.
    let (sender, lines) = mpsc::sync_channel::<String>(64);
    if step::copy_to(sender) {
        std::thread::spawn(move || lines.iter().for_each(|line| drop(url.post(&line))));
    }
}
