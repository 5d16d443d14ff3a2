//! The UEFI disk: a GPT with the ESP and one root slot. First boot lays out the rest.

use std::fs::File;
use std::io::{Seek, SeekFrom};

use anyhow::{Result, bail};
use gptman::{GPT, GPTPartitionEntry};
use kimg_firstboot::layout::{BLOCK, ESP_TYPE, SLOT_TYPE};

use super::boot::Boot;
use super::erofs::Erofs;
use super::fat::Volume;
use super::verity::{self, VerityWriter};
use crate::digest::Digest;
use crate::recipe::Recipe;
use crate::tree::Tree;

const SECTOR: u64 = 512;
const MIB: u64 = 1 << 20;
const LEAST_SLOT: u64 = 2048 * MIB;
const LEAST_ESP: u64 = 128 * MIB;
/// Those of both slots, with room for each to double. The unused part is a hole in the file.
const UKIS_IN_ESP: u64 = 4;
const BACKUP_TABLE: u64 = 33 * SECTOR;

/// `disk` must be empty.
pub fn write(tree: &Tree, recipe: &Recipe, mut disk: &File) -> Result<()> {
    let boot = Boot::of(tree, recipe)?;
    // The UKI holds the kernel, and nothing reads it from the root.
    let mut root = tree.clone();
    root.remove(&boot.kernel_path);
    let erofs = Erofs::plan(&root)?;

    let esp = MIB..MIB + LEAST_ESP.max((UKIS_IN_ESP * boot.size()).next_multiple_of(MIB));
    let root_size = verity::slot_blocks(erofs.blocks()) * BLOCK;
    let slot = esp.end..esp.end + root_size.next_multiple_of(MIB);
    let slot_size = slot_size(recipe, root_size)?;
    disk.set_len((slot.end + BACKUP_TABLE).next_multiple_of(MIB))?;

    disk.seek(SeekFrom::Start(slot.start))?;
    let mut writer = VerityWriter::new(disk, Digest::of_value(&("salt", &recipe.name)));
    erofs.write(&mut writer)?;
    let uki = boot.uki(recipe, &writer.finish()?, slot_size)?;

    let id = Digest::of(&uki);
    let loader_path = format!("EFI/BOOT/BOOT{}.EFI", recipe.arch.names().efi.to_uppercase());
    let files: [(&str, &[u8]); _] = [
        (&loader_path, &boot.loader),
        (&format!("EFI/Linux/kimg-{}.efi", id.short()), &uki),
        ("loader/loader.conf", b"timeout 0\neditor no\n"),
    ];
    let serial = id.uuid("volume").as_fields().0;
    Volume { label: "ESP", serial, size: esp.end - esp.start, files: &files }
        .write(disk, esp.start)?;

    let mut table = GPT::new_from(&mut disk, SECTOR, id.uuid("disk").to_bytes_le())?;
    for (number, name, kind, bytes) in
        [(1, "esp", ESP_TYPE, esp), (2, "kimg-slot-a", SLOT_TYPE, slot)]
    {
        table[number] = GPTPartitionEntry {
            partition_type_guid: kind.to_bytes_le(),
            unique_partition_guid: id.uuid(name).to_bytes_le(),
            starting_lba: bytes.start / SECTOR,
            ending_lba: bytes.end / SECTOR - 1,
            attribute_bits: 0,
            partition_name: name.into(),
        };
    }
    table.write_into(&mut disk)?;
    Ok(GPT::write_protective_mbr_into(&mut disk, SECTOR)?)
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
