//! What a machine boots over the network. The root comes as a second initrd, so any loader will do,
//! and the kernel needs no network driver before it has its root.

use std::fs::File;
use std::io::{BufWriter, Write};

use anyhow::{Context, Result};
use cpio::newc::{Builder, ModeFileType};
use kimg_firstboot::layout::NETBOOT_IMAGE;

use super::BUFFER;
use super::disk::Disk;
use crate::tree::Tree;

pub const FOLDER: &str = "pxe";

/// The iPXE variable that holds more kernel arguments, such as `ds=`.
pub const ARGUMENTS: &str = "kimg-arguments";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Script,
    Kernel,
    Initrd,
    Root,
    BiosLoader,
    UefiLoader,
}

impl Part {
    pub const ALL: [Self; 6] =
        [Self::Script, Self::Kernel, Self::Initrd, Self::Root, Self::BiosLoader, Self::UefiLoader];

    pub fn name(self) -> &'static str {
        match self {
            Self::Script => "boot.ipxe",
            Self::Kernel => "kernel",
            Self::Initrd => "initrd",
            Self::Root => "root",
            Self::BiosLoader => "undionly.kpxe",
            Self::UefiLoader => "snponly.efi",
        }
    }

    /// Both of these builds of iPXE use the firmware's own network driver.
    fn path_in_image(self) -> Option<String> {
        let is_loader = matches!(self, Self::BiosLoader | Self::UefiLoader);
        is_loader.then(|| format!("/usr/lib/ipxe/{}", self.name()))
    }

    /// The loaders come along only if the image has them.
    pub fn of(tree: &Tree) -> impl Iterator<Item = Self> {
        let is_there = |part: &Self| part.path_in_image().is_none_or(|it| tree.file(&it).is_some());
        Self::ALL.into_iter().filter(is_there)
    }

    pub fn write(self, disk: &Disk, tree: &Tree, mut out: &File) -> Result<()> {
        match self {
            Self::Script => out.write_all(script(&disk.cmdline).as_bytes())?,
            Self::Kernel => out.write_all(&disk.boot.kernel)?,
            Self::Initrd => {
                out.write_all(&disk.boot.initrd)?;
                // The loader puts the root right behind it, and the kernel wants that aligned.
                out.set_len(disk.boot.initrd.len().next_multiple_of(4) as u64)?;
            }
            Self::Root => write_root(disk, out)?,
            Self::BiosLoader | Self::UefiLoader => {
                let loader = self.path_in_image().and_then(|path| tree.file(&path));
                loader.context("the image has no iPXE")?.write_to(&mut out)?;
            }
        }
        Ok(())
    }
}

fn script(cmdline: &str) -> String {
    // iPXE would act on these. In its quotes and after its backslash, they stay text.
    let escape = |word: &str| match word {
        ";" | "||" | "&&" => format!("\\{word}"),
        _ => word
            .chars()
            .flat_map(|c| "\\'\"#{".contains(c).then_some('\\').into_iter().chain([c]))
            .collect(),
    };
    let cmdline = cmdline.split(' ').map(escape).collect::<Vec<_>>().join(" ");
    format!(
        "#!ipxe\n\
         kernel kernel initrd=initrd initrd=root {cmdline} ${{{ARGUMENTS}}}\n\
         initrd initrd\n\
         initrd root\n\
         boot\n"
    )
}

/// An archive of the disk, less the unused end of its ESP.
fn write_root(disk: &Disk, out: &File) -> Result<()> {
    let [head, slot, _] = disk.written();
    let len = (head.end + slot.end - slot.start).try_into().ok();
    let len = len.context("a netbooted root must be under 4 GiB: bake fewer images")?;
    let entry = Builder::new(&NETBOOT_IMAGE[1..]).mode(0o400).ino(1);
    let mut out = BufWriter::with_capacity(BUFFER, out);
    let mut writer = entry.set_mode_file_type(ModeFileType::Regular).write(&mut out, len);
    [head, slot].into_iter().try_for_each(|extent| disk.copy(extent, &mut writer))?;
    writer.finish()?;
    Ok(cpio::newc::trailer(out)?.flush()?)
}
