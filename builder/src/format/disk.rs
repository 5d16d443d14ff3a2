//! The UEFI disk: a GPT with the ESP and one root slot. First boot lays out the rest.
//! Every other bootable format is made from it.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Result, bail};
use gptman::{GPT, GPTPartitionEntry};
use kimg_firstboot::image::entry::Entry;
use kimg_firstboot::image::verity::{self, Verity};
use kimg_firstboot::image::{DESCRIPTION, Image};
use kimg_firstboot::layout::{BLOCK, ESP_TYPE, SLOT_TYPE, SMALLEST_STATE};

use super::BUFFER;
use super::boot::Boot;
use super::erofs::Erofs;
use super::fat::Volume;
use super::verity::VerityWriter;
use crate::digest::Digest;
use crate::recipe::Recipe;
use crate::tree::Tree;

const SECTOR: u64 = 512;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const LEAST_SLOT: u64 = 2 * GIB;
const LEAST_ESP: u64 = 128 * MIB;
/// Those of both slots, with room for each to double. The unused part is a hole in the file.
const UKIS_IN_ESP: u64 = 4;

/// The partition table lies within this much of each end.
pub const TABLE: u64 = 40 * SECTOR;

/// A disk that has been written, and where things are on it.
pub struct Disk {
    file: File,
    id: Digest,
    pub image: Image,
    pub verity: Verity,
    pub boot: Boot,
    pub cmdline: String,
    pub esp: Range<u64>,
    /// The ESP is blank from here on.
    esp_used_to: u64,
    pub slot: Range<u64>,
    slot_size: u64,
}

/// `file` must be empty.
pub fn write(tree: &Tree, recipe: &Recipe, mut file: &File) -> Result<Disk> {
    let boot = Boot::of(tree, recipe)?;
    // The UKI holds these, and nothing reads them from the root.
    let mut root = tree.clone();
    boot.taken.iter().for_each(|path| root.remove(path));
    let erofs = Erofs::plan(&root)?;

    let esp = MIB..MIB + LEAST_ESP.max((UKIS_IN_ESP * boot.size()).next_multiple_of(MIB));
    let root_size = verity::slot_blocks(erofs.blocks()) * BLOCK;
    let slot = esp.end..esp.end + root_size.next_multiple_of(MIB);
    let slot_size = slot_size(recipe, root_size)?;
    file.set_len(slot.end + MIB)?;

    file.seek(SeekFrom::Start(slot.start))?;
    let mut writer = VerityWriter::new(file, Digest::of_value(&("salt", &recipe.name)).0);
    erofs.write(&mut writer)?;
    let verity = writer.finish()?;
    let (cmdline, id) = boot.cmdline(recipe, &verity, slot_size)?;
    let description = serde_json::from_str(&tree.text(DESCRIPTION)?.unwrap_or_default())?;
    let (image, entry) = (Image { id, description }, Entry::first(id));
    let (uki_path, entry_path, entry_text) = (id.uki_path(), entry.path(), entry.text());
    let uki = boot.uki(&cmdline)?;

    let id = Digest::of(&uki);
    let loader_path = format!("EFI/BOOT/BOOT{}.EFI", recipe.arch.names().efi.to_uppercase());
    let files: [(&str, &[u8]); _] = [
        (&loader_path, &boot.loader),
        (&uki_path, &uki),
        (&entry_path, entry_text.as_bytes()),
        ("loader/loader.conf", b"timeout 0\neditor no\n"),
    ];
    let serial = id.uuid("volume").as_fields().0;
    let volume = Volume { label: "ESP", serial, size: esp.end - esp.start, files: &files };
    let esp_used_to = volume.write(file, esp.start)?.next_multiple_of(BLOCK);

    let disk = Disk {
        file: file.try_clone()?,
        id,
        image,
        verity,
        boot,
        cmdline,
        esp,
        esp_used_to,
        slot,
        slot_size,
    };
    disk.write_table(file).map(|()| disk)
}

impl Disk {
    pub fn size(&self) -> u64 {
        self.slot.end + MIB
    }

    /// The fewest whole GiB on which it boots.
    pub fn least_size(&self) -> u64 {
        let slot = self.slot_size.max(self.slot.end - self.slot.start).next_multiple_of(MIB);
        (self.slot.start + 2 * slot + SMALLEST_STATE + MIB).next_multiple_of(GIB)
    }

    /// The table with the ESP, the slot, and the table's backup. All else is zeros.
    pub fn written(&self) -> [Range<u64>; 3] {
        [0..self.esp_used_to, self.slot.clone(), self.size() - TABLE..self.size()]
    }

    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start).try_into()?];
        self.file.read_exact_at(&mut bytes, range.start)?;
        Ok(bytes)
    }

    pub fn copy(&self, range: Range<u64>, out: &mut impl Write) -> Result<()> {
        let mut buffer = vec![0; BUFFER];
        for start in range.clone().step_by(BUFFER) {
            let part = &mut buffer[..(range.end - start).min(BUFFER as u64) as usize];
            self.file.read_exact_at(part, start)?;
            out.write_all(part)?;
        }
        Ok(())
    }

    /// Gives `file` this disk's table, made for the size that `file` has.
    pub fn write_table(&self, mut file: &File) -> Result<()> {
        let mut table = GPT::new_from(&mut file, SECTOR, self.id.uuid("disk").to_bytes_le())?;
        for (number, name, kind, bytes) in
            [(1, "esp", ESP_TYPE, &self.esp), (2, "kimg-slot-a", SLOT_TYPE, &self.slot)]
        {
            table[number] = GPTPartitionEntry {
                partition_type_guid: kind.to_bytes_le(),
                unique_partition_guid: self.id.uuid(name).to_bytes_le(),
                starting_lba: bytes.start / SECTOR,
                ending_lba: bytes.end / SECTOR - 1,
                attribute_bits: 0,
                partition_name: name.into(),
            };
        }
        table.write_into(&mut file)?;
        Ok(GPT::write_protective_mbr_into(&mut file, SECTOR)?)
    }
}

/// Enough for a raw disk of `size` bytes to boot on.
pub fn room_for(recipe: &Recipe, size: u64) -> u64 {
    let slot = recipe.slot_size.as_ref().map_or(LEAST_SLOT.max(2 * size), |it| it.0);
    size + 2 * slot + SMALLEST_STATE
}

fn slot_size(recipe: &Recipe, root_size: u64) -> Result<u64> {
    match &recipe.slot_size {
        None => Ok(LEAST_SLOT.max((2 * root_size).next_multiple_of(MIB))),
        Some(size) if size.0 >= root_size => Ok(size.0),
        Some(size) => {
            let cause = format!("the root takes {} MiB, which is more", root_size.div_ceil(MIB));
            bail!(size.problem(cause).hint("raise `slot_size`, or leave it out"))
        }
    }
}
