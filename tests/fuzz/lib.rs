//! Feeds a parser damaged copies of valid inputs. `scripts/fuzz` tries many more than a test does.

use std::cell::Cell;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner, contextualize_config};

/// What parsers tend to trip over, with a space between one and the next.
const AWKWARD: &str = "\0 \n \r \t \" ' \\ \\\n ` # : :: ; , = - -- . .. ../ / // @ % %i $ ${ * ! & \
    | [ ] { } {{ }} [] {} ( ) ~ null true 0 -1 08 0x 1e99 255 256 4096 65536 177777 4294967295 \
    4294967296 9223372036854775807 18446744073709551615 99999999999999999999999 é İ ß \u{a0} \
    \u{2028} \u{feff} 🙂";

#[derive(Clone, Debug)]
enum Replacement {
    Awkward(&'static str),
    Byte(u8),
    /// That many copies of what is replaced.
    Copies(usize),
    /// Up to that many bytes from anywhere in any sample.
    Borrowed(Index, usize),
}

#[derive(Clone, Copy, Debug)]
enum Extent {
    Bytes(usize),
    /// As much as the replacement has, so that a binary format's offsets hold.
    Same,
    Word,
    Line,
    Rest,
}

fn edits() -> impl Strategy<Value = Vec<(Index, Extent, Replacement)>> {
    let extent = prop_oneof![
        4 => (0..4usize).prop_map(Extent::Bytes),
        4 => Just(Extent::Same),
        8 => Just(Extent::Word),
        3 => Just(Extent::Line),
        1 => Just(Extent::Rest),
    ];
    let replacement = prop_oneof![
        4 => select(Vec::from_iter(AWKWARD.split(' ').chain([" "]))).prop_map(Replacement::Awkward),
        1 => prop_oneof![Just(0xff), any::<u8>()].prop_map(Replacement::Byte),
        2 => select(&[0, 0, 2, 3, 70][..]).prop_map(Replacement::Copies),
        2 => (any::<Index>(), 1..40usize).prop_map(|(at, len)| Replacement::Borrowed(at, len)),
    ];
    vec((any::<Index>(), extent, replacement), 1..4)
}

fn edit(bytes: &mut Vec<u8>, (at, extent, replacement): (Index, Extent, Replacement), all: &[u8]) {
    let at = at.index(bytes.len() + 1);
    let around = |is_within: fn(&u8) -> bool| {
        let before = bytes[..at].iter().rev().take_while(|it| is_within(it)).count();
        at - before..at + bytes[at..].iter().take_while(|it| is_within(it)).count()
    };
    let onward = |len: usize| at..bytes.len().min(at + len);
    let range = match extent {
        Extent::Bytes(len) => onward(len),
        Extent::Same => onward(1),
        Extent::Word => around(u8::is_ascii_alphanumeric),
        Extent::Line => {
            let line = around(|byte| *byte != b'\n');
            line.start..bytes.len().min(line.end + 1)
        }
        Extent::Rest => at..bytes.len(),
    };
    let new = match replacement {
        Replacement::Awkward(text) => text.into(),
        Replacement::Byte(byte) => vec![byte],
        Replacement::Copies(count) => bytes[range.clone()].repeat(count),
        Replacement::Borrowed(at, len) => {
            all[at.index(all.len())..].iter().take(len).copied().collect()
        }
    };
    let range = if matches!(extent, Extent::Same) { onward(new.len()) } else { range };
    bytes.splice(range, new);
}

/// `read` tells whether it takes an input, and panics if what it made of it is unsound. It must
/// take each sample, and refuse some damage.
#[track_caller]
pub fn bytes(samples: &[impl AsRef<[u8]>], read: impl Fn(&[u8]) -> bool) {
    let samples: Vec<_> = samples.iter().map(|it| it.as_ref().to_vec()).collect();
    for sample in &samples {
        assert!(read(sample), "a sample is refused: {}", sample.escape_ascii());
    }
    let all = samples.concat();
    let damaged = (select(samples), edits()).prop_map(move |(mut bytes, edits)| {
        edits.into_iter().for_each(|it| edit(&mut bytes, it, &all));
        Input(bytes)
    });
    let config = ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    let has_refused = Cell::new(false);
    let outcome = TestRunner::new(contextualize_config(config)).run(&damaged, |Input(bytes)| {
        has_refused.set(!read(&bytes) || has_refused.get());
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    assert!(has_refused.get(), "no damage was refused");
}

#[track_caller]
pub fn text(samples: &[impl AsRef<str>], read: impl Fn(&str) -> bool) {
    let samples: Vec<_> = samples.iter().map(|it| it.as_ref()).collect();
    bytes(&samples, |bytes| read(&String::from_utf8_lossy(bytes)));
}

struct Input(Vec<u8>);

impl std::fmt::Debug for Input {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "b\"{}\"", self.0.escape_ascii())
    }
}
