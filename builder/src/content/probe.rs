//! Learns what indexes and lints need to know of a file, once, as it enters the store.

use std::io::{BufReader, Read};
use std::sync::Arc;

use anyhow::{Result, ensure};
use object::elf::{self, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian as LE, ReadCache, ReadRef};
use serde::{Deserialize, Serialize};

use super::{Backing, Reader, Stored, decompressed};
use crate::problem::Problem;

const MAX_MODULE: u64 = 512 << 20;

#[derive(Serialize, Deserialize)]
pub enum Role {
    Plain,
    /// A 64-bit program or shared library.
    Elf(Box<Linkage>),
    /// With the words of its `#!` line.
    Script(Vec<String>),
    /// A kernel module, with those of its `.modinfo` fields that the indexes need.
    Module(Vec<(String, String)>),
    /// It holds a cluster's keys.
    Secret,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Linkage {
    pub machine: u16,
    pub interpreter: Option<String>,
    pub soname: Option<String>,
    pub needed: Vec<String>,
    pub search_path: Vec<String>,
}

impl Role {
    pub fn secret_problem(name: &str) -> Problem {
        let name = if name.is_empty() { "the file" } else { name };
        Problem::new(format!("{name} holds a cluster's secrets, which no image may"))
            .hint("keep the cluster's files outside what the recipe takes in")
    }
}

pub(super) fn probed(mut stored: Stored, backing: &Backing, name: &str) -> Result<Arc<Stored>> {
    let Some(first) = stored.chunks.first() else { return Ok(Arc::new(stored)) };
    let head = backing.read_plain(first)?;
    let reader = Reader::new(&stored, backing);
    // A lone file's name is not known here.
    let may_be_module = name.contains(".ko") || name == "/";
    stored.role = if may_be_module && let Some(role) = module_role(Reader::new(&stored, backing)) {
        role
    } else if head.starts_with(&elf::ELFMAG) {
        linkage(&ReadCache::new(reader)).map_or(Role::Plain, |it| Role::Elf(Box::new(it)))
    } else if (stored.chunks.len() == 1 || is_iso(&head)) && crate::secrets::are_in(&head) {
        Role::Secret
    } else if let Some(rest) = head.strip_prefix(b"#!") {
        let line = rest.split(|byte| *byte == b'\n').next().unwrap_or_default();
        let line = String::from_utf8_lossy(line);
        let words = line.split([' ', '\t']).filter(|word| !word.is_empty());
        Role::Script(words.take(3).map(str::to_owned).collect())
    } else {
        Role::Plain
    };
    Ok(Arc::new(stored))
}

/// A seed is padded to several chunks, and has its files in the first.
fn is_iso(head: &[u8]) -> bool {
    head.get(0x8001..0x8006) == Some(b"CD001")
}

/// Reads program headers, as the loader does: stripped files may have no sections.
fn linkage<'a>(file: impl ReadRef<'a>) -> Option<Linkage> {
    let header = FileHeader64::<LE>::parse(file).ok()?;
    let segments = header.program_headers(header.endian().ok()?, file).ok()?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let mut linkage = Linkage { machine: header.e_machine(LE).0, ..Linkage::default() };
    linkage.interpreter = segments.iter().find_map(|it| it.interpreter(LE, file).ok()?).map(text);
    let Some(tags) = segments.iter().find_map(|it| it.dynamic(LE, file).ok()?) else {
        return (!segments.is_empty()).then_some(linkage);
    };
    let address = tags.iter().find(|tag| tag.d_tag(LE) == elf::DT_STRTAB)?.d_val(LE);
    let strings =
        segments.iter().filter(|it| it.p_type(LE) == elf::PT_LOAD).find_map(|segment| {
            let within = address.checked_sub(segment.p_vaddr(LE))?;
            (within < segment.p_filesz(LE)).then_some(segment.p_offset(LE).checked_add(within)?)
        })?;
    for tag in tags {
        let string = || {
            let range = strings.checked_add(tag.d_val(LE))?..file.len().ok()?;
            file.read_bytes_at_until(range, 0).ok().map(text)
        };
        match tag.d_tag(LE) {
            elf::DT_NEEDED => linkage.needed.push(string()?),
            elf::DT_SONAME => linkage.soname = string(),
            elf::DT_RUNPATH | elf::DT_RPATH => {
                linkage.search_path.extend(string()?.split(':').map(str::to_owned));
            }
            _ => {}
        }
    }
    Some(linkage)
}

/// A kernel module as a plain ELF file.
pub fn module_object(file: impl Read) -> Result<Vec<u8>> {
    let mut plain = decompressed(BufReader::new(file))?;
    let mut object = vec![0; 18];
    plain.read_exact(&mut object)?;
    ensure!(object.starts_with(&elf::ELFMAG) && object.ends_with(&[1, 0]), "it is no object file");
    plain.take(MAX_MODULE).read_to_end(&mut object)?;
    Ok(object)
}

fn module_role(file: impl Read) -> Option<Role> {
    let object = &module_object(file).ok()?[..];
    let sections = FileHeader64::<LE>::parse(object).ok()?.sections(LE, object).ok()?;
    let info = sections.section_by_name(LE, b".modinfo")?.1.data(LE, object).ok()?;
    let needed = ["alias", "depends", "softdep", "weakdep"];
    Some(Role::Module(module_fields(info).filter(|(key, _)| needed.contains(&&**key)).collect()))
}

pub fn module_fields(modinfo: &[u8]) -> impl Iterator<Item = (String, String)> {
    modinfo.split(|byte| *byte == 0).filter_map(|field| {
        let (key, value) = str::from_utf8(field).ok()?.split_once('=')?;
        Some((key.to_owned(), value.to_owned()))
    })
}
