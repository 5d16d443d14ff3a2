//! Reads and writes the GPT of real disks.

use std::io::{Seek, SeekFrom};

use anyhow::{Context, Result};
use fs_err::os::unix::fs::FileExt;
use fs_err::{File, OpenOptions};
use gptman::{GPT, GPTHeader, GPTPartitionEntry};
use kimg_firstboot::layout::{BLOCK, STATE_TYPE, Verity};
use kimg_firstboot::pki::random;
use uuid::Uuid;

use super::table::{Partition, Table};
use super::verity;

/// One of the attribute bits that GPT leaves to each partition type.
const UNFORMATTED: u64 = 1 << 48;

pub fn random_id() -> Uuid {
    uuid::Builder::from_random_bytes(random()).into_uuid()
}

pub struct Disk {
    pub device: String,
    pub table: Table,
    gpt: GPT,
}

impl Disk {
    /// The disks that have a GPT, by name.
    pub fn all() -> Result<Vec<Self>> {
        let mut disks = Vec::new();
        for entry in fs_err::read_dir("/sys/block")? {
            disks.extend(Self::open(format!("/dev/{}", entry?.file_name().display())).ok());
        }
        disks.sort_by(|a, b| a.device.cmp(&b.device));
        Ok(disks)
    }

    fn open(device: String) -> Result<Self> {
        let gpt = GPT::find_from(&mut File::open(&device)?)?;
        let partitions = gpt.iter().filter(|(_, entry)| entry.is_used()).map(|(number, entry)| {
            let kind = Uuid::from_bytes_le(entry.partition_type_guid);
            Partition {
                number,
                kind,
                id: Uuid::from_bytes_le(entry.unique_partition_guid),
                bytes: entry.starting_lba * gpt.sector_size
                    ..(entry.ending_lba + 1) * gpt.sector_size,
                unformatted: kind == STATE_TYPE && entry.attribute_bits & UNFORMATTED != 0,
            }
        });
        let id = Uuid::from_bytes_le(gpt.header.disk_guid);
        Ok(Self { device, table: Table { id, partitions: partitions.collect() }, gpt })
    }

    pub fn partition_device(&self, number: u32) -> String {
        let separator = if self.device.ends_with(|c: char| c.is_ascii_digit()) { "p" } else { "" };
        format!("{}{separator}{number}", self.device)
    }

    /// The number of the slot that holds the root which this kernel was built with.
    pub fn slot_holding(&self, root: &Verity) -> Result<u32> {
        let file = File::open(&self.device)?;
        let holds_root = |slot: &&Partition| {
            let mut top = [0; BLOCK as usize];
            let offset = slot.bytes.start + root.first_hash_block() * BLOCK;
            file.read_exact_at(&mut top, offset).is_ok() && verity::is_top_block(&top, root)
        };
        let slot = self.table.slots().find(holds_root).map(|slot| slot.number);
        slot.with_context(|| {
            format!("the root on {} is damaged, or is not this kernel's", self.device)
        })
    }

    /// Makes the slots and the state partition of a fresh disk, or grows a used disk's state.
    pub fn lay_out(&mut self, slot_size: u64) -> Result<()> {
        let size = File::open(&self.device)?.seek(SeekFrom::End(0))?;
        let wanted =
            self.table.laid_out(size, slot_size, random_id).context(self.device.clone())?;
        if wanted != self.table || self.gpt.is_backup() {
            let mut file = self.write(wanted)?;
            gptman::linux::reread_partition_table(file.file_mut())?;
        }
        Ok(())
    }

    pub fn mark_formatted(&mut self) -> Result<()> {
        self.write(self.table.formatted()).map(drop)
    }

    /// The backup goes first, so that a power cut always leaves one whole table, and never a
    /// backup older than the primary.
    fn write(&mut self, table: Table) -> Result<File> {
        let mut file = OpenOptions::new().read(true).write(true).open(&self.device)?;
        let sector = self.gpt.sector_size;
        for partition in &table.partitions {
            let entry = &mut self.gpt[partition.number];
            if entry.is_unused() {
                let name = if partition.kind == STATE_TYPE { "kimg-state" } else { "kimg-slot" };
                entry.partition_name = name.into();
            }
            entry.partition_type_guid = partition.kind.to_bytes_le();
            entry.unique_partition_guid = partition.id.to_bytes_le();
            entry.starting_lba = partition.bytes.start / sector;
            entry.ending_lba = partition.bytes.end / sector - 1;
            if partition.kind == STATE_TYPE {
                entry.attribute_bits = if partition.unformatted { UNFORMATTED } else { 0 };
            }
        }
        let entries: Vec<GPTPartitionEntry> = self.gpt.iter().map(|(_, e)| e.clone()).collect();
        let mut primary = self.gpt.header.clone();
        (primary.primary_lba, primary.partition_entry_lba) = (1, 2);
        primary.disk_guid = table.id.to_bytes_le();
        primary.update_from(&mut file, sector)?;
        let backup = GPTHeader {
            primary_lba: primary.backup_lba,
            backup_lba: primary.primary_lba,
            partition_entry_lba: primary.last_usable_lba + 1,
            ..primary.clone()
        };
        GPT::write_protective_mbr_into(&mut file, sector)?;
        for mut header in [backup, primary] {
            header.write_into(&mut file, sector, &entries)?;
            file.sync_all()?;
        }
        self.table = table;
        Ok(file)
    }
}

#[cfg(test)]
mod tests {
    use super::super::table::tests::{fresh, used};
    use super::*;

    #[test]
    fn either_copy_of_a_written_table_is_enough() {
        let mut image = tempfile::NamedTempFile::new().unwrap();
        image.as_file().set_len(8 << 30).unwrap();
        let device = image.path().to_str().unwrap().to_owned();
        let gpt = GPT::new_from(&mut image, 512, [0; 16]).unwrap();
        let mut table = used();
        table.partitions[3].unformatted = true;
        Disk { device: device.clone(), table: fresh(), gpt }.write(table.clone()).unwrap();

        let reopen = || Disk::open(device.clone()).unwrap();
        assert_eq!((reopen().table, reopen().gpt.is_primary()), (table.clone(), true));
        let file = OpenOptions::new().write(true).open(&device).unwrap();
        file.write_all_at(&[0; 512], 1024).unwrap();
        assert_eq!((reopen().table, reopen().gpt.is_primary()), (table.clone(), false));
        reopen().mark_formatted().unwrap();
        assert_eq!((reopen().table, reopen().gpt.is_primary()), (table.formatted(), true));
    }
}
