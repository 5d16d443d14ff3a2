//! Does for a container node what the boot loader and the initrd do for a machine: chooses an entry,
//! counts its try, and finds its root.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use kimg_firstboot::image::ImageId;
use kimg_firstboot::image::entry::{Credit, Entry};
use kimg_firstboot::image::verity::Verity;
use kimg_firstboot::layout::{CONTAINER_ESP, CONTAINER_SLOTS};
use nix::mount::MsFlags;
use nix::sched::{CloneFlags, unshare};
use object::{Object, ObjectSection};

use super::process::complete;
use crate::digest::Digest;

pub struct Boot {
    pub root: PathBuf,
    /// For init, in the place of a kernel's.
    pub arguments: Vec<String>,
}

/// `first_root` is what the node's disk came with. A slot is mounted for the calling thread alone.
pub fn boot(first_root: &Path, node: &Path) -> Result<Boot> {
    let (state, hash) = (node.join("state"), Digest::of(first_root.as_os_str().as_encoded_bytes()));
    let (esp, first) = (state.join(CONTAINER_ESP), Entry::first(hash.image_id()));
    if !esp.exists() {
        let path = esp.join(first.path());
        fs_err::create_dir_all(path.parent().context("an entry is in a folder")?)?;
        fs_err::write(path, first.text())?;
    }
    let entry = Entry::all(&esp)?.pop().context("the node has no boot entry")?;
    if entry.credit == Credit::OneTry {
        entry.change(&esp, Credit::Spent)?;
    }
    let mut arguments = vec![format!("{}={}", ImageId::ARGUMENT, entry.image)];
    if entry.image == first.image {
        return Ok(Boot { root: first_root.into(), arguments });
    }

    let verity = verity_in(&fs_err::read(esp.join(entry.image.uki_path()))?)?;
    let mut slots = CONTAINER_SLOTS.into_iter().map(|name| state.join(name));
    let slot = slots.find(|slot| File::open(slot).is_ok_and(|slot| verity.is_in(&slot, 0)));
    let root = node.join("root");
    mount(&slot.context("no slot holds the entry's root")?, &root)
        .context("an upgraded container node needs a host with Linux 6.10, and EROFS with zstd")?;
    arguments.push(format!("{}={verity}", Verity::ARGUMENT));
    Ok(Boot { root, arguments })
}

fn verity_in(uki: &[u8]) -> Result<Verity> {
    let uki = object::read::pe::PeFile64::parse(uki)?;
    let cmdline = uki.section_by_name(".cmdline").context("the UKI has no command line")?.data()?;
    let mut words = str::from_utf8(cmdline)?.split(' ');
    let value = words.find_map(|word| word.strip_prefix(Verity::ARGUMENT)?.strip_prefix('='));
    value.context("the UKI names no root")?.parse()
}

fn mount(slot: &Path, root: &Path) -> Result<()> {
    fs_err::create_dir_all(root)?;
    unshare(CloneFlags::CLONE_NEWNS)?;
    let (none, apart) = (None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE);
    nix::mount::mount(none, "/", none, apart, none)?;
    complete(Command::new("mount").args(["-t", "erofs", "-o", "ro,loop"]).args([slot, root]))
}
