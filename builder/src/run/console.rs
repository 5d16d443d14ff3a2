//! Makes whole, printable lines of what firmware, the kernel and programs write to one console.

use std::io::{BufRead, BufReader, Read};
use std::sync::mpsc::Sender;
use std::thread::{self, JoinHandle};

use super::lab::Node;
use super::timeline::Message;

/// Passes a console's lines on until it is closed.
pub(super) fn relay(
    node: &Node,
    console: impl Read + Send + 'static,
    sender: Sender<Message>,
) -> JoinHandle<()> {
    let name = node.name.clone();
    let send = move |line| drop(sender.send(Message::Console { node: name.clone(), line }));
    thread::spawn(move || lines(console).for_each(send))
}

/// The kernel prints at once, even in the middle of a program's line. That line is mended here,
/// and follows the kernel's.
pub fn lines(console: impl Read) -> impl Iterator<Item = String> {
    let mut unfinished = String::new();
    let raw = BufReader::new(console).split(b'\n').map_while(Result::ok);
    let whole = raw.map(move |line| {
        let line = String::from_utf8_lossy(&line);
        match line.match_indices('[').find(|(at, _)| starts_with_kernel_time(&line[*at..])) {
            Some((at, _)) => {
                unfinished += &line[..at];
                line[at..].into()
            }
            None => std::mem::take(&mut unfinished) + &line,
        }
    });
    whole.map(|line: String| printable(&line)).filter(|line| !line.is_empty())
}

/// As in `[   12.345678]`.
fn starts_with_kernel_time(text: &str) -> bool {
    let time = text[1..].split_once(']').and_then(|(time, _)| time.trim_start().split_once('.'));
    time.is_some_and(|(seconds, micros)| seconds.parse::<u32>().is_ok() && micros.len() == 6)
}

fn printable(line: &str) -> String {
    let mut pieces = line.split('\x1b');
    let mut text = String::from(pieces.next().unwrap_or_default());
    // An escape sequence ends with its first letter.
    text.extend(pieces.filter_map(|piece| Some(piece.split_once(char::is_alphabetic)?.1)));
    text.replace(char::is_control, "").trim_end().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_the_kernel_broke_into_is_mended() {
        let console = "[\x1b[0;32m OK \x1b[0m]\r\n\r\n\
                       kimg: rea[   12.345678] cni0: up\r\ndy[   12.345679] veth\r\n: done\r\n";
        let expected =
            ["[ OK ]", "[   12.345678] cni0: up", "[   12.345679] veth", "kimg: ready: done"];
        assert_eq!(lines(console.as_bytes()).collect::<Vec<_>>(), expected);
    }
}
