//! How to make one image from the blocks of another, and a few more.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::verity::Hash;

/// The start of a block's hash. If two blocks share one, the finished image fails its check.
pub type Mark = [u8; 8];

pub fn mark(hash: &Hash) -> Mark {
    std::array::from_fn(|index| hash[index])
}

/// A run of blocks: those that the node holds from this one on, or else ones that are sent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Piece(pub Option<u64>, pub u64);

pub fn pieces(held: &[Mark], wanted: &[Mark]) -> Vec<Piece> {
    let places: HashMap<&Mark, u64> = held.iter().zip(0..).collect();
    let mut pieces = Vec::new();
    for mark in wanted {
        let place = places.get(mark).copied();
        match pieces.last_mut() {
            Some(Piece(Some(start), count))
                if held.get((*start + *count) as usize) == Some(mark) =>
            {
                *count += 1;
            }
            Some(Piece(None, count)) if place.is_none() => *count += 1,
            _ => pieces.push(Piece(place, 1)),
        }
    }
    pieces
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_what_is_lacking_is_sent(held in vec(0..9u8, 0..30), wanted in vec(0..12u8, 0..30)) {
            let marks = |blocks: &[u8]| Vec::from_iter(blocks.iter().map(|&block| [block; 8]));
            let mut lacking = wanted.iter().filter(|block| !held.contains(block));
            let mut made = Vec::<u8>::new();
            for Piece(start, count) in pieces(&marks(&held), &marks(&wanted)) {
                match start {
                    Some(start) => made.extend(&held[start as usize..][..count as usize]),
                    None => made.extend(lacking.by_ref().take(count as usize)),
                }
            }
            prop_assert_eq!(made, wanted);
        }
    }
}
