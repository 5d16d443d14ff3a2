//! A tree as a tar stream.

use std::io::{self, Cursor, Read};

use tar::{Builder, EntryType, Header};

use super::{EPOCH, Kind, Node, Tree};
use crate::content::Content;
use crate::path::ImagePath;

const RECORD: usize = 512;

/// A stretch of the stream. Contents stay apart, so that a writer can copy them compressed.
pub enum Piece<'a> {
    Bytes(Vec<u8>),
    Content(&'a Content),
}

pub fn pieces(tree: &Tree) -> impl Iterator<Item = io::Result<Piece<'_>>> {
    let members = tree.with_hard_links().flat_map(|(path, node, linked)| {
        let body = node.content().filter(|_| linked.is_none()).into_iter().flat_map(|content| {
            let padding = content.size().next_multiple_of(RECORD as u64) - content.size();
            [Ok(Piece::Content(content)), Ok(Piece::Bytes(vec![0; padding as usize]))]
        });
        std::iter::once(header(path, node, linked).map(Piece::Bytes)).chain(body)
    });
    members.chain([Ok(Piece::Bytes(vec![0; 2 * RECORD]))])
}

pub fn reader(tree: &Tree) -> impl Read {
    Concatenation { pieces: pieces(tree), current: Box::new(io::empty()) }
}

fn header(path: &ImagePath, node: &Node, linked: Option<&ImagePath>) -> io::Result<Vec<u8>> {
    let inode = &*node.inode;
    let mut header = Header::new_gnu();
    header.set_mode(inode.mode.into());
    header.set_uid(inode.uid.into());
    header.set_gid(inode.gid.into());
    header.set_mtime(EPOCH);
    header.set_size(node.content().filter(|_| linked.is_none()).map_or(0, Content::size));
    header.set_entry_type(match inode.kind {
        _ if linked.is_some() => EntryType::Link,
        Kind::Folder => EntryType::Directory,
        Kind::File(_) => EntryType::Regular,
        Kind::Symlink(_) => EntryType::Symlink,
        Kind::CharDevice(..) => EntryType::Char,
        Kind::BlockDevice(..) => EntryType::Block,
        Kind::Fifo => EntryType::Fifo,
    });
    if let Kind::CharDevice(major, minor) | Kind::BlockDevice(major, minor) = inode.kind {
        header.set_device_major(major)?;
        header.set_device_minor(minor)?;
    }

    let xattrs = inode.xattrs.iter().filter(|_| linked.is_none());
    let mut records: Vec<_> =
        xattrs.map(|(name, value)| (format!("SCHILY.xattr.{name}"), &value[..])).collect();
    // The literal form, since the tar crate would tidy a target like `a//b/.`.
    if let Some(target) = linked.map(ImagePath::relative).or(node.link())
        && header.set_link_name_literal(target).is_err()
    {
        header.set_link_name_literal("long")?;
        records.push(("linkpath".to_owned(), target.as_bytes()));
    }
    let name = match (path.relative(), node.is_folder()) {
        ("", _) => "./".to_owned(),
        (name, true) => format!("{name}/"),
        (name, false) => name.to_owned(),
    };
    let mut tar = Builder::new(Vec::new());
    tar.append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), *value)))?;
    tar.append_data(&mut header, name, io::empty())?;
    Ok(std::mem::take(tar.get_mut()))
}

struct Concatenation<'a, I> {
    pieces: I,
    current: Box<dyn Read + 'a>,
}

impl<'a, I: Iterator<Item = io::Result<Piece<'a>>>> Read for Concatenation<'a, I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.current.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            self.current = match self.pieces.next().transpose()? {
                Some(Piece::Bytes(bytes)) => Box::new(Cursor::new(bytes)),
                Some(Piece::Content(content)) => Box::new(content.reader()),
                None => return Ok(0),
            };
        }
    }
}
