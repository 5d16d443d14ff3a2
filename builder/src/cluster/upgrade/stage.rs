//! Puts an image in nodes' spare slots, sending each only the blocks that it lacks.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::DeflateEncoder;
use indicatif::DecimalBytes;
use kimg_firstboot::image::delta::{self, Piece};
use kimg_firstboot::image::verity::Hash;
use kimg_firstboot::remote::{Payload, Request};
use tempfile::NamedTempFile;

use crate::cluster::agents::Agents;
use crate::cluster::survey::Member;
use crate::digest::Digest;
use crate::format::update::UpdateFile;
use crate::progress;

/// A longer run of new blocks is a file's, and compressed already.
const LONGEST_DEFLATED: u64 = 2048;

struct Delta {
    pieces: Vec<Piece>,
    blocks: NamedTempFile,
}

pub struct Stager {
    pub update: UpdateFile,
    /// By what a node holds, which is the same for most.
    deltas: Mutex<BTreeMap<Digest, Arc<Delta>>>,
    /// Both ways, for all nodes.
    pub bytes_moved: AtomicU64,
}

impl Stager {
    pub fn new(update: UpdateFile) -> Self {
        Self { update, deltas: Mutex::default(), bytes_moved: 0.into() }
    }

    pub fn stage(&self, agents: &Agents, member: &Member) -> Result<()> {
        let image = &self.update.header.image;
        let send = || {
            let spare = member.ask_status(agents)?.slots.spare;
            if spare.is_some_and(|spare| spare.id == image.id) {
                return Ok(());
            }
            let mut held = Vec::new();
            let salt =
                agents.exchange(&member.host, &Request::Holdings, Payload::default(), &mut held)?;
            let delta = self.delta(salt, &held)?;
            let request = Request::Stage {
                update: self.update.header.clone().into(),
                pieces: delta.pieces.clone(),
            };
            agents.exchange::<()>(
                &member.host,
                &request,
                Payload::of_file(delta.blocks.path())?,
                &mut std::io::sink(),
            )?;

            let moved = (held.len() + serde_json::to_vec(&request)?.len()) as u64
                + delta.blocks.as_file().metadata()?.len();
            self.bytes_moved.fetch_add(moved, Ordering::Relaxed);
            progress::note(format_args!(
                "{member}: staged, with {} over the network",
                DecimalBytes(moved)
            ));
            anyhow::Ok(())
        };
        // A node that has just taken a backup may be slow to answer.
        send().or_else(|_| send()).with_context(|| format!("cannot stage {image} on {member}"))
    }

    fn delta(&self, salt: Option<Hash>, held: &[u8]) -> Result<Arc<Delta>> {
        let (mut deltas, key) = (self.deltas.lock().unwrap(), Digest::of(held));
        if let Some(delta) = deltas.get(&key) {
            return Ok(delta.clone());
        }
        let hashes = self.update.hashes(&salt.unwrap_or(self.update.header.verity.salt))?;
        let pieces =
            delta::pieces(held.as_chunks().0, &Vec::from_iter(hashes.iter().map(delta::mark)));
        let is_mostly_files =
            pieces.iter().any(|Piece(start, count)| start.is_none() && *count > LONGEST_DEFLATED);
        let level = if is_mostly_files { Compression::none() } else { Compression::default() };
        let (mut out, mut first) = (DeflateEncoder::new(NamedTempFile::new()?, level), 0);
        for &Piece(start, count) in &pieces {
            for done in (0..count).step_by(256).filter(|_| start.is_none()) {
                out.write_all(&self.update.blocks(first + done, (count - done).min(256))?)?;
            }
            first += count;
        }
        Ok(deltas.entry(key).or_insert(Delta { pieces, blocks: out.finish()? }.into()).clone())
    }
}
