//! Reads archives, whose kind is told by their first bytes, and the packages made of them.

use std::io::{self, BufRead, BufReader, Read, Seek};

use anyhow::{Result, bail, ensure};
use zip::ZipArchive;

use super::allowance::Allowance;
use super::tar;
use crate::content::{Entry, EntryKind, PackWriter, decompressed};
use crate::path::ImagePath;

/// Where a Debian package's pack has the control files.
pub const CONTROL: &str = "/DEBIAN";

const ZIP: &[u8] = b"PK";

pub fn read(
    mut file: impl BufRead + Seek,
    allowance: &Allowance,
    pack: &mut PackWriter,
) -> Result<()> {
    match file.fill_buf()? {
        [] => bail!("it is empty"),
        [b'P', b'K', 3 | 5, ..] => read_zip(file, allowance, pack),
        _ => read_tar(file, &ImagePath::root(), allowance, pack),
    }
}

pub fn read_conda(
    mut file: impl BufRead + Seek,
    allowance: &Allowance,
    pack: &mut PackWriter,
) -> Result<()> {
    if !file.fill_buf()?.starts_with(ZIP) {
        return read(file, allowance, pack);
    }
    let mut zip = ZipArchive::new(file)?;
    for index in 0..zip.len() {
        let member = zip.by_index(index)?;
        if member.name_raw().starts_with(b"pkg-") {
            return read_tar(BufReader::new(member), &ImagePath::root(), allowance, pack);
        }
    }
    bail!("it is not a conda package")
}

pub fn read_deb(file: impl Read, allowance: &Allowance, pack: &mut PackWriter) -> Result<()> {
    let mut deb = ar::Archive::new(file);
    while let Some(member) = deb.next_entry().transpose()? {
        let folder = match member.header().identifier() {
            name if name.starts_with(b"control.tar") => CONTROL,
            name if name.starts_with(b"data.tar") => "/",
            _ => continue,
        };
        read_tar(
            BufReader::with_capacity(64 << 10, member),
            &ImagePath::new(folder)?,
            allowance,
            pack,
        )?;
    }
    Ok(())
}

fn read_tar(
    file: impl BufRead,
    folder: &ImagePath,
    allowance: &Allowance,
    pack: &mut PackWriter,
) -> Result<()> {
    let (mut plain, mut head) = (decompressed(file)?, Vec::new());
    plain.by_ref().take(512).read_to_end(&mut head)?;
    let is_tar = head.get(257..262) == Some(b"ustar") || head == [0; 512];
    ensure!(is_tar, "it is neither a zip nor a tar (plain, gzip, xz, zstd or bzip2)");
    let mut plain = head.chain(plain);
    tar::read(&mut plain, folder, allowance, pack)?;
    // What is left is the second of the two end marks, and a compressed stream's checksum.
    ensure!(io::copy(&mut allowance.meter(plain), &mut io::sink())? > 0, "it is cut short");
    Ok(())
}

fn read_zip(file: impl Read + Seek, allowance: &Allowance, pack: &mut PackWriter) -> Result<()> {
    let mut zip = ZipArchive::new(file)?;
    for index in 0..zip.len() {
        let mut member = zip.by_index(index)?;
        let name = member.name()?.replace('\\', "/");
        // Zips made elsewhere carry no modes, or ones that let everybody write.
        let is_executable = member.unix_mode().is_some_and(|mode| mode & 0o100 != 0);
        let (kind, mode) = if name.ends_with('/') {
            (EntryKind::Folder, 0o755)
        } else if member.is_symlink() {
            (EntryKind::Symlink(io::read_to_string((&mut member).take(4096))?), 0o777)
        } else {
            (EntryKind::File(None), if is_executable { 0o755 } else { 0o644 })
        };
        pack.add(Entry::new(ImagePath::new(&name)?, kind, mode), allowance.meter(member))?;
    }
    Ok(())
}
