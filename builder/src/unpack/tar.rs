//! Reads a tar stream.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use tar::EntryType;

use super::allowance::Allowance;
use crate::content::{Entry, EntryKind, PackWriter, is_kept_xattr};
use crate::path::ImagePath;

pub fn read(
    stream: impl Read,
    folder: &ImagePath,
    allowance: &Allowance,
    pack: &mut PackWriter,
) -> Result<()> {
    // A hard link may name another one; this leads from each name to the file.
    let mut targets = HashMap::new();
    let mut archive = tar::Archive::new(allowance.meter(stream));
    let mut members = archive.entries()?;
    while let Some(mut member) = allowance.for_headers(|| members.next()).transpose()? {
        let path = folder.join(&text(&member.path_bytes())?)?;
        let link = text(&member.link_name_bytes().unwrap_or_default())?;
        let header = member.header().clone();
        allowance.expect(member.size()).with_context(|| path.to_string())?;
        if header.entry_type().is_gnu_sparse() {
            allowance.spend(member.size())?;
        }
        let device = |number: io::Result<Option<u32>>| number.map(Option::unwrap_or_default);
        let kind = match header.entry_type() {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                targets.insert(path.clone(), path.clone());
                EntryKind::File(None)
            }
            EntryType::Directory => EntryKind::Folder,
            EntryType::Symlink => EntryKind::Symlink(link),
            EntryType::Link => {
                let named = folder.join(&link).with_context(|| format!("the hard link {path}"))?;
                let file = targets.get(&named).cloned();
                targets.extend(file.clone().map(|file| (path.clone(), file)));
                EntryKind::HardLink(file.unwrap_or(named))
            }
            EntryType::Char => EntryKind::CharDevice(
                device(header.device_major())?,
                device(header.device_minor())?,
            ),
            EntryType::Block => EntryKind::BlockDevice(
                device(header.device_major())?,
                device(header.device_minor())?,
            ),
            EntryType::Fifo => EntryKind::Fifo,
            EntryType::XGlobalHeader => continue,
            other => bail!("{path} is of the unknown type {other:?}"),
        };
        let entry = Entry {
            has_dot: member.path_bytes().starts_with(b"./"),
            xattrs: xattrs(&mut member).with_context(|| path.to_string())?,
            mode: (header.mode()? & 0o7777) as u16,
            // Some writers leave the owner blank.
            uid: header.uid().unwrap_or(0).try_into()?,
            gid: header.gid().unwrap_or(0).try_into()?,
            path,
            kind,
        };
        pack.add(entry, &mut member)?;
        // Or what no image wants would count as the next one's headers.
        io::copy(&mut member, &mut io::sink())?;
    }
    Ok(())
}

fn text(name: &[u8]) -> Result<String> {
    String::from_utf8(name.to_vec())
        .with_context(|| format!("the name {} is not UTF-8", name.escape_ascii()))
}

fn xattrs(member: &mut tar::Entry<impl Read>) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut xattrs = BTreeMap::new();
    for record in member.pax_extensions()?.into_iter().flatten() {
        let record = record?;
        let key = record.key()?;
        ensure!(!key.starts_with("GNU.sparse."), "it is sparse in the pax way; pack it without -S");
        if let Some(name) = key.strip_prefix("SCHILY.xattr.")
            && is_kept_xattr(name)
        {
            xattrs.insert(name.to_owned(), record.value_bytes().to_vec());
        }
    }
    Ok(xattrs)
}
