//! What `kimg cluster upgrade` takes: a disk's root and UKI. Nodes work out the hash tree.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::Version;
use kimg_firstboot::image::Update;
use kimg_firstboot::image::verity::{Hash, Verity};
use kimg_firstboot::layout::BLOCK;

use super::BUFFER;
use super::disk::Disk;
use super::verity::hash_blocks;
use crate::digest::Digest;
use crate::problem::Problem;

const MAX_HEADER: u64 = 4 << 20;

pub fn write(disk: &Disk, baked: Vec<String>, mut out: &File) -> Result<()> {
    let (uki, verity) = (disk.boot.uki(&disk.cmdline)?, disk.verity);
    let mut header = serde_json::to_vec(&Update {
        format: Update::FORMAT.into(),
        version: Version,
        image: disk.image.clone(),
        verity,
        uki_size: uki.len() as u64,
        uki_sha256: Digest::of(&uki).0,
        baked,
    })?;
    header.resize((header.len() + 1).next_multiple_of(BLOCK as usize) - 1, b' ');
    header.push(b'\n');
    out.write_all(&header)?;
    disk.copy(disk.slot.start..disk.slot.start + verity.data_blocks * BLOCK, &mut out)?;
    Ok(out.write_all(&uki)?)
}

/// One that has been checked.
pub struct UpdateFile {
    file: File,
    pub header: Update,
    header_blocks: u64,
    hashes: Vec<Hash>,
}

impl UpdateFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file: File = fs_err::File::open(path)?.into();
        Self::read(file).with_context(|| {
            let hint = "give a NAME.update, as `kimg build --format update` writes it";
            Problem::new(format!("cannot use {}", path.display())).hint(hint)
        })
    }

    fn read(file: File) -> Result<Self> {
        let mut first = Vec::new();
        BufReader::new((&file).take(MAX_HEADER)).read_until(b'\n', &mut first)?;
        let start = format!(r#"{{"format":"{}""#, Update::FORMAT);
        let header_blocks = first.len() as u64 / BLOCK;
        ensure!(first.starts_with(start.as_bytes()), "it is not an update");
        let header: Update = serde_json::from_slice(&first)?;
        let Update { verity, uki_size, uki_sha256, .. } = header;
        let blocks =
            verity.data_blocks.saturating_add(uki_size / BLOCK).saturating_add(header_blocks);
        let len = file.metadata()?.len();
        ensure!(
            verity.data_blocks > 1 && blocks.checked_mul(BLOCK) == Some(len),
            "it is cut short"
        );

        let mut update = Self { file, header, header_blocks, hashes: Vec::new() };
        update.hashes = update.hash_all(&verity.salt)?;
        let (found, _) =
            Verity::over(verity.salt, update.hashes[..verity.data_blocks as usize].into());
        let uki = update.blocks(verity.data_blocks, uki_size / BLOCK)?;
        ensure!(found == verity && Digest::of(uki).0 == uki_sha256, "it is damaged");
        Ok(update)
    }

    pub fn blocks(&self, first: u64, count: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (count * BLOCK) as usize];
        self.file.read_exact_at(&mut bytes, (self.header_blocks + first) * BLOCK)?;
        Ok(bytes)
    }

    /// Of each block, as a node whose image has this salt would hash it.
    pub fn hashes(&self, salt: &Hash) -> Result<Vec<Hash>> {
        if *salt == self.header.verity.salt { Ok(self.hashes.clone()) } else { self.hash_all(salt) }
    }

    fn hash_all(&self, salt: &Hash) -> Result<Vec<Hash>> {
        let (mut hashes, all, batch) = (Vec::new(), self.header.blocks(), BUFFER as u64 / BLOCK);
        for first in (0..all).step_by(batch as usize) {
            hashes.extend(hash_blocks(salt, &self.blocks(first, batch.min(all - first))?));
        }
        Ok(hashes)
    }
}
