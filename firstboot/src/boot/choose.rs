//! Which disk is this machine's. Every fresh copy of an image has the same ids, so where the
//! evidence leaves a doubt, the answer is none.

use uuid::Uuid;

use super::table::Table;

/// Disks are given by their positions in the list that was chosen from.
#[derive(Debug, PartialEq, Eq)]
pub enum Choice {
    Use(usize),
    NotFound,
    /// Any of these could be the one.
    Twins(Vec<usize>),
    /// The boot order may be wrong, or the used disk may be another node's, attached for repair.
    FreshBesideUsed {
        fresh: usize,
        used: Vec<usize>,
    },
}

pub fn choose(disks: &[&Table], booted_esp: Option<Uuid>) -> Choice {
    let those = |test: &dyn Fn(&Table) -> bool| -> Vec<usize> {
        (0..disks.len()).filter(|&at| test(disks[at])).collect()
    };
    let was_booted = |table: &Table| booted_esp.is_none_or(|id| table.has_partition(id));
    let candidates = those(&|table| table.slots().next().is_some() && was_booted(table));
    let used = those(&|table| table.state().is_some());
    match candidates[..] {
        [] => Choice::NotFound,
        [only] if used.is_empty() || used.contains(&only) => Choice::Use(only),
        [fresh] => Choice::FreshBesideUsed { fresh, used },
        _ => Choice::Twins(candidates),
    }
}

#[cfg(test)]
mod tests {
    use super::super::table::tests::{fresh, used};
    use super::Choice::*;
    use super::*;

    fn esp(table: &Table) -> Option<Uuid> {
        Some(table.partitions[0].id)
    }

    #[test]
    fn a_lone_disk_is_used_unless_another_was_booted() {
        for disk in [fresh(), used()] {
            assert_eq!(choose(&[&disk], esp(&disk)), Use(0));
            assert_eq!(choose(&[&disk], None), Use(0));
            assert_eq!(choose(&[&disk], esp(&used())), NotFound);
        }
    }

    #[test]
    fn a_used_disk_that_was_booted_wins_in_any_company() {
        let (own, copy, anothers) = (used(), fresh(), used());
        assert_eq!(choose(&[&copy, &anothers, &own], esp(&own)), Use(2));
    }

    #[test]
    fn a_fresh_copy_beside_a_used_disk_is_not_a_blank_node() {
        let (copy, own) = (fresh(), used());
        assert_eq!(choose(&[&copy, &own], esp(&copy)), FreshBesideUsed { fresh: 0, used: vec![1] });
        assert_eq!(choose(&[&copy, &own], None), Twins(vec![0, 1]));
    }

    #[test]
    fn disks_with_the_same_ids_are_never_guessed_between() {
        for disk in [fresh(), used()] {
            assert_eq!(choose(&[&disk, &disk.clone()], esp(&disk)), Twins(vec![0, 1]));
        }
    }

    #[test]
    fn disks_of_other_systems_do_not_count() {
        let mut foreign = fresh();
        foreign.partitions.truncate(1);
        assert_eq!(choose(&[&foreign, &fresh()], None), Use(1));
    }
}
