//! Builds an image in the spare slot, from the running image's blocks and those that are sent.

use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fs_err::os::unix::fs::FileExt;
use fs_err::{File, OpenOptions};
use kimg_firstboot::image::Update;
use kimg_firstboot::image::delta::{Mark, Piece, mark};
use kimg_firstboot::image::verity::{self, Hash, Verity};
use kimg_firstboot::layout::BLOCK;
use kimg_firstboot::sha256;

use super::esp::Esp;
use super::{CHANGING, Ledger, RUNNING, running_id, spare_slot, trial};
use crate::system;

/// How many blocks are moved at once.
const BATCH: u64 = 256;

/// The running image's blocks: its root's, then its UKI's.
struct Holdings {
    slot: File,
    verity: Verity,
    uki: Vec<u8>,
}

impl Holdings {
    fn open() -> Result<Option<Self>> {
        if !Path::new(RUNNING).exists() {
            return Ok(None);
        }
        let uki = fs_err::read(Esp::open()?.folder().join(running_id()?.uki_path()))?;
        let verity = system::kernel_argument(Verity::ARGUMENT)?.parse()?;
        Ok(Some(Self { slot: File::open(RUNNING)?, verity, uki }))
    }

    fn read(&self, start: u64, blocks: &mut [u8]) -> Result<()> {
        let (start, root_end) = (start * BLOCK, self.verity.data_blocks * BLOCK);
        let in_root = root_end.saturating_sub(start).min(blocks.len() as u64);
        let (of_root, of_uki) = blocks.split_at_mut(in_root as usize);
        self.slot.read_exact_at(of_root, start)?;
        let rest = self.uki.get(start.saturating_sub(root_end) as usize..);
        Ok(rest.unwrap_or_default().read_exact(of_uki)?)
    }
}

/// The salt, and the mark of each block that the node can lend. Its hash tree has most of them.
pub fn holdings() -> Result<(Option<Hash>, Vec<Mark>)> {
    let Some(Holdings { slot, verity, uki }) = Holdings::open()? else {
        return Ok(Default::default());
    };
    let mut hashes = vec![Hash::default(); verity.data_blocks as usize];
    slot.read_exact_at(hashes.as_flattened_mut(), verity.leaves().start)?;
    let (blocks, _) = uki.as_chunks::<{ BLOCK as usize }>();
    hashes.extend(blocks.iter().map(|block| verity::hash(&verity.salt, block)));
    Ok((Some(verity.salt), hashes.iter().map(mark).collect()))
}

pub(super) fn room() -> Result<u64> {
    if system::in_container() {
        return Ok(u64::MAX);
    }
    Ok(File::open(spare_slot())?.seek(SeekFrom::End(0))?)
}

pub fn stage(update: &Update, pieces: &[Piece], sent: &mut dyn Read) -> Result<()> {
    let _changing = CHANGING.lock().unwrap();
    ensure!(trial()?.is_none(), "the running image is still on trial");
    ensure!(update.slot_bytes() <= room()?, "the image is larger than the slot");
    ensure!(update.image.id != running_id()?, "this node runs that image");
    let (held, mut slot) = (Holdings::open()?, OpenOptions::new().write(true).open(spare_slot())?);
    let mut ledger = vacate(&slot, held.as_ref())?;

    let mut sent = flate2::read::DeflateDecoder::new(sent);
    let (mut hashes, mut uki, mut buffer) =
        (Vec::new(), Vec::new(), vec![0; (BATCH * BLOCK) as usize]);
    for &Piece(start, count) in pieces {
        for done in (0..count).step_by(BATCH as usize) {
            let blocks = &mut buffer[..((count - done).min(BATCH) * BLOCK) as usize];
            match start {
                Some(start) => {
                    held.as_ref().context("no block is held")?.read(start + done, blocks)?
                }
                None => sent.read_exact(blocks).context("the image is cut short")?,
            }
            let root_left = (update.verity.data_blocks - hashes.len() as u64) * BLOCK;
            let (of_root, of_uki) = blocks.split_at(blocks.len().min(root_left as usize));
            slot.write_all(of_root)?;
            let hash = |block| verity::hash(&update.verity.salt, block);
            hashes.extend(of_root.chunks(BLOCK as usize).map(hash));
            uki.extend_from_slice(of_uki);
        }
    }
    let differs = "what was staged is not that image, so nothing will boot it";
    ensure!(hashes.len() > 1 && sha256(&uki) == update.uki_sha256, differs);
    let (verity, tree) = Verity::over(update.verity.salt, hashes);
    ensure!(verity == update.verity, differs);

    // A slot is known by the top of its tree, so that reaches the disk last.
    let (top, below) = tree.split_at(2 * BLOCK as usize);
    slot.write_all_at(below, (verity.data_blocks + 2) * BLOCK)?;
    slot.sync_data()?;
    slot.write_all(top)?;
    slot.sync_data()?;

    let esp = Esp::open()?;
    esp.write(&update.image.id.uki_path(), &uki)?;
    esp.close()?;
    ledger.spare = Some(update.image.clone());
    ledger.save()
}

/// Sees to it that nothing boots the spare slot, whatever it comes to hold.
fn vacate(slot: &File, held: Option<&Holdings>) -> Result<Ledger> {
    let ledger = Ledger { failed: Ledger::load()?.failed, ..Ledger::default() };
    ledger.save()?;
    let esp = Esp::open()?;
    esp.drop_all_but(running_id()?)?;
    esp.close()?;
    // Two images that differ only in their UKIs have the same root.
    if let Some(Holdings { verity, .. }) = held {
        slot.write_all_at(&[0; BLOCK as usize], verity.first_hash_block() * BLOCK)?;
        slot.sync_data()?;
    }
    Ok(ledger)
}
