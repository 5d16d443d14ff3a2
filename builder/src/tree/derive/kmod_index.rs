//! The binary index that kmod reads: a prefix tree, each node written after its children.

const MAGIC: u32 = 0xb007_f457;
const VERSION: u32 = 0x0002_0001;

/// Set in the offset of a node, to tell which parts it has.
const HAS_PREFIX: u32 = 1 << 31;
const HAS_VALUES: u32 = 1 << 30;
const HAS_CHILDREN: u32 = 1 << 29;

/// Where a key has several values, they keep their order.
pub fn encode(mut entries: Vec<(String, String)>) -> Vec<u8> {
    entries.retain(|(key, _)| key.is_ascii());
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    entries.dedup();
    let mut index = [MAGIC, VERSION, 0].map(u32::to_be_bytes).concat();
    let root = write_node(&mut index, &entries, 0);
    index[8..12].copy_from_slice(&root.to_be_bytes());
    index
}

/// The keys of `entries` agree in their first `depth` bytes.
fn write_node(index: &mut Vec<u8>, entries: &[(String, String)], depth: usize) -> u32 {
    let key =
        |entry: Option<&(String, String)>| entry.map_or(Vec::new(), |it| it.0[depth..].into());
    let (first, last) = (key(entries.first()), key(entries.last()));
    let prefix = &first[..first.iter().zip(&last).take_while(|(a, b)| a == b).count()];
    let depth = depth + prefix.len();
    let (values, below) = entries.split_at(entries.partition_point(|it| it.0.len() == depth));
    let next_byte = |entry: &(String, String)| entry.0.as_bytes()[depth];
    let children: Vec<_> = below
        .chunk_by(|a, b| next_byte(a) == next_byte(b))
        .map(|child| (next_byte(&child[0]), write_node(index, child, depth + 1)))
        .collect();

    let mut offset = index.len() as u32;
    if !prefix.is_empty() {
        offset |= HAS_PREFIX;
        index.extend(prefix.iter().chain(&[0]));
    }
    if let (Some(&(lowest, _)), Some(&(highest, _))) = (children.first(), children.last()) {
        offset |= HAS_CHILDREN;
        index.extend([lowest, highest]);
        for byte in lowest..=highest {
            let child = children.iter().find(|child| child.0 == byte);
            index.extend(child.map_or(0, |child| child.1).to_be_bytes());
        }
    }
    if !values.is_empty() {
        offset |= HAS_VALUES;
        index.extend((values.len() as u32).to_be_bytes());
        for ((_, value), priority) in values.iter().zip(0u32..) {
            index.extend(priority.to_be_bytes().into_iter().chain(value.bytes()).chain([0]));
        }
    }
    offset
}
