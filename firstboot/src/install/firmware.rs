//! Tells UEFI to boot from a disk.

use std::path::Path;

use anyhow::{Context, Result};

use crate::boot::table::Partition;
use crate::efi::{self, Variable};

const LABEL: &str = "kimg";
const LOADER: &str = if cfg!(target_arch = "aarch64") {
    r"\EFI\BOOT\BOOTAA64.EFI"
} else {
    r"\EFI\BOOT\BOOTX64.EFI"
};

pub fn is_uefi() -> bool {
    Path::new(efi::FOLDER).exists()
}

/// Some firmware puts its own order back at each start, so the next boot is named as well.
pub fn prefer(esp: &Partition) -> Result<()> {
    let entry = |number: u16| Variable::of_firmware(&format!("Boot{number:04X}"));
    let [boot_order, boot_next] = ["BootOrder", "BootNext"].map(Variable::of_firmware);
    let order = boot_order.read()?.unwrap_or_default();
    let order: Vec<_> = order.as_chunks().0.iter().map(|it| u16::from_le_bytes(*it)).collect();
    let option = |number| entry(number).read().ok().flatten();
    let is_ours = |&number: &u16| {
        option(number).is_some_and(|it| it.get(6..).is_some_and(|it| it.starts_with(&wide(LABEL))))
    };
    let is_free = |&number: &u16| !entry(number).exists();
    let number = order.iter().copied().find(is_ours).or_else(|| (0..=u16::MAX).find(is_free));
    let number = number.context("the firmware has no room for a boot entry")?;

    entry(number).write(&load_option(esp))?;
    let order = [number].into_iter().chain(order.into_iter().filter(|other| *other != number));
    boot_order.write(&Vec::from_iter(order.flat_map(u16::to_le_bytes)))?;
    boot_next.write(&number.to_le_bytes())
}

fn wide(text: &str) -> Vec<u8> {
    text.encode_utf16().chain([0]).flat_map(u16::to_le_bytes).collect()
}

/// An EFI_LOAD_OPTION whose device path is a GPT partition, then a file.
fn load_option(esp: &Partition) -> Vec<u8> {
    const ACTIVE: [u8; 4] = 1u32.to_le_bytes();
    let node =
        |kind: [u8; 2], body: &[u8]| [&kind, &(body.len() as u16 + 4).to_le_bytes(), body].concat();
    let sectors =
        [esp.bytes.start, esp.bytes.end - esp.bytes.start].map(|it| (it / 512).to_le_bytes());
    let partition =
        [&esp.number.to_le_bytes(), sectors.as_flattened(), &esp.id.to_bytes_le(), &[2, 2]];
    let path =
        [node([4, 1], &partition.concat()), node([4, 4], &wide(LOADER)), node([0x7f, 0xff], &[])]
            .concat();
    [&ACTIVE[..], &(path.len() as u16).to_le_bytes(), &wide(LABEL), &path].concat()
}
