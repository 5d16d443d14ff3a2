//! Reads and writes the GPT of real disks.

use std::io::{Seek, SeekFrom};

use anyhow::{Context, Result};
use fs_err::os::unix::fs::FileExt;
use fs_err::{File, OpenOptions};
use gptman::{GPT, GPTHeader, GPTPartitionEntry};
use kimg_firstboot::image::verity::Verity;
use kimg_firstboot::layout::{ESP_TYPE, ISO_DESCRIPTOR, ISO_SIGNATURE, STATE_TYPE};
use kimg_firstboot::pki::random;
use uuid::Uuid;

use super::table::{Partition, Table};

/// One of the attribute bits that GPT leaves to each partition type.
const UNFORMATTED: u64 = 1 << 48;

pub fn random_id() -> Uuid {
    uuid::Builder::from_random_bytes(random()).into_uuid()
}

pub struct Disk {
    pub device: String,
    pub table: Table,
    pub is_iso: bool,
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

    pub fn open(device: String) -> Result<Self> {
        let (mut file, mut descriptor) = (File::open(&device)?, [0; ISO_SIGNATURE.len()]);
        let gpt = GPT::find_from(&mut file)?;
        file.read_exact_at(&mut descriptor, ISO_DESCRIPTOR)?;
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
        let table = Table { id, partitions: partitions.collect() };
        Ok(Self { device, table, is_iso: descriptor == ISO_SIGNATURE, gpt })
    }

    /// Gives `device` this table, in place of any that it has.
    pub fn create(device: &str, table: Table) -> Result<Self> {
        let gpt = GPT::new_from(&mut File::open(device)?, 512, table.id.to_bytes_le())?;
        let mut disk = Self { device: device.into(), table: table.clone(), is_iso: false, gpt };
        disk.write(table).map(|_| disk)
    }

    pub fn partition_device(&self, number: u32) -> String {
        let separator = if self.device.ends_with(|c: char| c.is_ascii_digit()) { "p" } else { "" };
        format!("{}{separator}{number}", self.device)
    }

    /// Which of the slots holds the root that this kernel was built with.
    pub fn slot_holding(&self, root: &Verity) -> Result<usize> {
        let file = File::open(&self.device)?;
        let slot = self.table.slots().position(|slot| root.is_in(file.file(), slot.bytes.start));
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
    /// backup older than the primary. A new disk shows no table before it has the protective MBR.
    fn write(&mut self, table: Table) -> Result<File> {
        let mut file = OpenOptions::new().read(true).write(true).open(&self.device)?;
        let sector = self.gpt.sector_size;
        for partition in &table.partitions {
            let entry = &mut self.gpt[partition.number];
            if entry.is_unused() {
                let name = match partition.kind {
                    ESP_TYPE => "esp",
                    STATE_TYPE => "kimg-state",
                    _ => "kimg-slot",
                };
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
        for mut header in [backup, primary] {
            header.write_into(&mut file, sector, &entries)?;
            file.sync_all()?;
        }
        GPT::write_protective_mbr_into(&mut file, sector)?;
        file.sync_all()?;
        self.table = table;
        Ok(file)
    }
}

#[cfg(test)]
mod tests {
    use super::super::table::tests::used;
    use super::*;

    #[test]
    fn either_copy_of_a_written_table_is_enough() {
        let image = tempfile::NamedTempFile::new().unwrap();
        image.as_file().set_len(8 << 30).unwrap();
        let device = image.path().to_str().unwrap().to_owned();
        let mut table = used();
        table.partitions[3].unformatted = true;
        Disk::create(&device, table.clone()).unwrap();

        let reopen = || Disk::open(device.clone()).unwrap();
        assert_eq!((reopen().table, reopen().gpt.is_primary()), (table.clone(), true));
        let file = OpenOptions::new().write(true).open(&device).unwrap();
        file.write_all_at(&[0; 512], 1024).unwrap();
        assert_eq!((reopen().table, reopen().gpt.is_primary()), (table.clone(), false));
        reopen().mark_formatted().unwrap();
        assert_eq!((reopen().table, reopen().gpt.is_primary()), (table.formatted(), true));
    }
}
