//! A folder's contents: blocks of entries in name order, each block's names after its entries.

use super::BLOCK;

const ENTRY_LEN: usize = 12;

/// `describe` gives the inode number and file type of an entry's target.
pub fn encode(entries: &[(&str, usize)], describe: impl Fn(usize) -> (u64, u8)) -> Vec<u8> {
    let (mut bytes, mut rest) = (Vec::new(), entries);
    while !rest.is_empty() {
        let mut used = 0;
        let fitting = rest.iter().take_while(|(name, _)| {
            used += ENTRY_LEN + name.len();
            used <= BLOCK
        });
        let block;
        (block, rest) = rest.split_at(fitting.count());

        bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        let mut name_offset = block.len() * ENTRY_LEN;
        for &(name, target) in block {
            let (number, file_type) = describe(target);
            bytes.extend(number.to_le_bytes());
            bytes.extend((name_offset as u16).to_le_bytes());
            bytes.extend([file_type, 0]);
            name_offset += name.len();
        }
        bytes.extend(block.iter().flat_map(|(name, _)| name.bytes()));
    }
    bytes
}
