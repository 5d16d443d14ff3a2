//! A disk's partitions, and what they should become.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use kimg_firstboot::layout::{ESP_TYPE, SLOT_TYPE, SMALLEST_STATE, STATE_TYPE};
use uuid::Uuid;

const MIB: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    pub number: u32,
    pub kind: Uuid,
    pub id: Uuid,
    pub bytes: Range<u64>,
    /// Set in the write that creates a state partition, and cleared before it is first mounted.
    /// Nothing else is ever formatted.
    pub unformatted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    pub id: Uuid,
    pub partitions: Vec<Partition>,
}

impl Table {
    pub fn has_partition(&self, id: Uuid) -> bool {
        self.partitions.iter().any(|partition| partition.id == id)
    }

    pub fn slots(&self) -> impl Iterator<Item = &Partition> {
        self.partitions.iter().filter(|partition| partition.kind == SLOT_TYPE)
    }

    pub fn state(&self) -> Option<&Partition> {
        self.partitions.iter().find(|partition| partition.kind == STATE_TYPE)
    }

    pub fn formatted(&self) -> Self {
        let mut table = self.clone();
        table.partitions.iter_mut().for_each(|partition| partition.unformatted = false);
        table
    }

    /// The table that a disk of `disk_size` bytes should have. No partition moves or shrinks.
    pub fn laid_out(
        &self,
        disk_size: u64,
        slot_size: u64,
        new_id: impl Fn() -> Uuid,
    ) -> Result<Self> {
        // The last mebibyte is left to the backup table.
        let end = (disk_size / MIB).saturating_sub(1) * MIB;
        if self.state().is_some() {
            return Ok(self.grown_to(end));
        }
        let (esp, slot) = match &self.partitions[..] {
            [esp, slot] if (esp.kind, slot.kind) == (ESP_TYPE, SLOT_TYPE) => (esp, slot),
            _ => bail!(
                "it is not a fresh image, yet has no state partition, so it was not changed. \
                 Repair its partition table, or write the image to it again to start afresh"
            ),
        };
        let slot_size = slot_size.max(slot.bytes.end - slot.bytes.start);
        let second_slot = (slot.bytes.start + slot_size).next_multiple_of(MIB);
        let state = (second_slot + slot_size).next_multiple_of(MIB);
        ensure!(
            state + SMALLEST_STATE <= end,
            "it has {} MiB, and two root slots and the state need {} MiB. Enlarge it, then boot again",
            disk_size / MIB,
            (state + SMALLEST_STATE) / MIB + 1
        );
        let partition = |number, kind, bytes| Partition {
            number,
            kind,
            id: new_id(),
            bytes,
            unformatted: kind == STATE_TYPE,
        };
        let partitions = vec![
            partition(esp.number, ESP_TYPE, esp.bytes.clone()),
            partition(slot.number, SLOT_TYPE, slot.bytes.start..second_slot),
            partition(slot.number + 1, SLOT_TYPE, second_slot..state),
            partition(slot.number + 2, STATE_TYPE, state..end),
        ];
        Ok(Self { id: new_id(), partitions })
    }

    fn grown_to(&self, end: u64) -> Self {
        let mut table = self.clone();
        let last = table.partitions.iter_mut().max_by_key(|partition| partition.bytes.end);
        if let Some(state) = last.filter(|partition| partition.kind == STATE_TYPE) {
            state.bytes.end = state.bytes.end.max(end);
        }
        table
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::disk::random_id;
    use super::*;

    const GIB: u64 = 1024 * MIB;

    pub fn fresh() -> Table {
        let partition = |number: u32, kind, bytes| {
            let id = Uuid::from_u128(number.into());
            Partition { number, kind, id, bytes, unformatted: false }
        };
        let esp = partition(1, ESP_TYPE, MIB..64 * MIB);
        let slot = partition(2, SLOT_TYPE, 64 * MIB..300 * MIB + 4096);
        Table { id: Uuid::from_u128(9), partitions: vec![esp, slot] }
    }

    pub fn used() -> Table {
        fresh().laid_out(8 * GIB, 2 * GIB, random_id).unwrap().formatted()
    }

    #[test]
    fn a_small_disk_is_told_the_size_that_would_do() {
        let error = fresh().laid_out(GIB, 2 * GIB, random_id).unwrap_err().to_string();
        assert!(error.contains("need 5185 MiB"), "{error}");
        assert!(fresh().laid_out(5185 * MIB, 2 * GIB, random_id).is_ok());
    }

    #[test]
    fn a_used_disk_that_lost_its_state_entry_is_not_fresh() {
        let mut table = used();
        table.partitions.pop();
        assert!(table.laid_out(8 * GIB, 2 * GIB, random_id).is_err());
    }

    #[test]
    fn the_state_does_not_grow_over_a_later_partition() {
        let mut table = used();
        let (kind, bytes) = (Uuid::max(), 9 * GIB..10 * GIB);
        table.partitions.push(Partition { number: 5, kind, id: kind, bytes, unformatted: false });
        assert_eq!(table.laid_out(20 * GIB, 2 * GIB, random_id).unwrap(), table);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_the_first_boot_makes_something_to_format(
            size in 10 * GIB..99 * GIB, growth in 0..9 * GIB, slot_size in 0..4 * GIB,
        ) {
            let first = fresh().laid_out(size, slot_size, random_id).unwrap();
            prop_assert!(first.partitions.is_sorted_by(|a, b| a.bytes.end <= b.bytes.start));
            prop_assert!(first.slots().all(|slot| slot.bytes.end - slot.bytes.start >= slot_size));
            for (old, new) in fresh().partitions.iter().zip(&first.partitions) {
                prop_assert!(old.id != new.id && !new.unformatted);
                prop_assert!(old.bytes.start == new.bytes.start && old.bytes.end <= new.bytes.end);
            }
            // A power cut before formatting leaves a table that asks for the same again.
            prop_assert!(first.state().unwrap().unformatted);
            prop_assert_eq!(&first.laid_out(size, slot_size, random_id).unwrap(), &first);

            let used = first.formatted();
            let later = used.laid_out(size + growth, GIB, random_id).unwrap();
            let (before, after) = (used.state().unwrap(), later.state().unwrap());
            prop_assert_eq!(&later.partitions[..3], &used.partitions[..3]);
            prop_assert_eq!(after, &Partition { bytes: before.bytes.start..after.bytes.end, ..before.clone() });
            prop_assert!((MIB..2 * MIB).contains(&(size + growth - after.bytes.end)));
        }
    }
}
