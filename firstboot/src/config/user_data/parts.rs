//! Unwraps user-data into its parts: gzip, base64, MIME, archives, includes and templates.

use std::io::Read;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flate2::read::MultiGzDecoder;

use super::mime::Message;
use super::{HEADER, Surroundings, jinja};
use crate::config::Refusal;
use crate::config::yaml::{Document, from_base64, text_of};

/// The most that user-data may unpack to, all its layers and includes together.
pub const MAX_UNPACKED: usize = 4 << 20;
const MAX_DEPTH: usize = 16;

/// How far into a file its kind shows.
const START: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Config,
    Script,
    Boothook,
    Archive,
    Include,
    Template,
    Unsupported,
}

/// Each kind's first line and MIME type. Longer prefixes come first.
const KINDS: [(Kind, &str, &str); 9] = [
    (Kind::Archive, "#cloud-config-archive", "text/cloud-config-archive"),
    (Kind::Unsupported, "#cloud-config-jsonp", "text/cloud-config-jsonp"),
    (Kind::Config, "#cloud-config", "text/cloud-config"),
    (Kind::Boothook, "#cloud-boothook", "text/cloud-boothook"),
    (Kind::Include, "#include-once", "text/x-include-once-url"),
    (Kind::Include, "#include", "text/x-include-url"),
    (Kind::Unsupported, "#part-handler", "text/part-handler"),
    (Kind::Template, "## template: jinja", "text/jinja2"),
    (Kind::Script, "#!", "text/x-shellscript"),
];

pub struct Part {
    pub kind: Kind,
    pub label: Label,
    pub body: Vec<u8>,
}

/// What a part's wrappers say of it.
#[derive(Clone, Default)]
pub struct Label {
    /// The way to it, for messages.
    pub place: Vec<String>,
    pub merge_type: Option<String>,
    pub filename: Option<String>,
    media_type: Option<String>,
    depth: usize,
}

impl Label {
    pub fn at(place: &str) -> Self {
        Self { place: vec![place.into()], ..Self::default() }
    }

    fn inner(&self, place: String) -> Self {
        let place = self.place.iter().cloned().chain([place]).collect();
        Self { place, depth: self.depth, ..Self::default() }
    }

    pub fn locate<T>(&self, result: Result<T>) -> Result<T> {
        self.place.iter().rfold(result, |result, place| result.context(place.clone()))
    }
}

pub struct Unpacker<'a> {
    surroundings: &'a mut dyn Surroundings,
    unpacked: usize,
    pub parts: Vec<Part>,
    pub refused: Vec<Refusal>,
}

impl<'a> Unpacker<'a> {
    pub fn new(surroundings: &'a mut dyn Surroundings) -> Self {
        Self { surroundings, unpacked: 0, parts: Vec::new(), refused: Vec::new() }
    }

    pub fn unpack(&mut self, bytes: &[u8], mut label: Label) -> Result<()> {
        self.unpacked += bytes.len();
        label.depth += 1;
        label.locate(self.check_limits(&label))?;

        let bytes = without_mark(bytes);
        if bytes.trim_ascii().is_empty() {
            return Ok(());
        }
        if is_gzip(bytes) {
            return self.unpack(&label.locate(gunzip(bytes))?, label);
        }
        let declared = KINDS.iter().find(|(.., name)| label.media_type.as_deref() == Some(name));
        // Terraform labels a part as plain text or cloud-config unless told otherwise.
        let kind = match (kind_of(bytes), label.media_type.as_deref()) {
            (Some(Kind::Script), Some("text/cloud-boothook")) => Some(Kind::Boothook),
            (Some(Kind::Script), Some("text/part-handler" | "text/x-shellscript-per-boot")) => {
                Some(Kind::Unsupported)
            }
            (found, _) => found.or(declared.map(|(kind, ..)| *kind)),
        };
        match kind {
            Some(_) if has_old_mac_line_ends(bytes) => {
                label.locate(Err(anyhow!("its lines end in CR alone: save it with Unix line ends")))
            }
            Some(kind) => self.add(kind, &with_unix_line_ends(bytes), label),
            None if is_mime(bytes) => {
                self.unpack_mime(Message::parse(bytes.trim_ascii_start()), label)
            }
            None => match from_base64(bytes).filter(|decoded| is_user_data(decoded)) {
                Some(decoded) => self.unpack(&decoded, label),
                None if label.media_type.is_some() => self.add(Kind::Unsupported, bytes, label),
                None => label.locate(text_of(bytes).and_then(|_| bail!(NO_HEADER))),
            },
        }
    }

    fn check_limits(&self, label: &Label) -> Result<()> {
        ensure!(self.unpacked <= MAX_UNPACKED, TOO_LARGE);
        ensure!(
            label.depth <= MAX_DEPTH,
            "it is wrapped over {MAX_DEPTH} deep: does an #include lead to itself?"
        );
        Ok(())
    }

    fn add(&mut self, kind: Kind, body: &[u8], label: Label) -> Result<()> {
        match kind {
            Kind::Config | Kind::Script | Kind::Boothook => {
                self.parts.push(Part { kind, label, body: body.into() });
            }
            Kind::Template => {
                let rendered = text_of(body)
                    .and_then(|text| jinja::render(text.trim_start(), self.surroundings));
                let mut place = label.place.clone();
                place.push("below the template's first line".into());
                let media_type = label.media_type.clone().filter(|name| name != "text/jinja2");
                let rendered = label.locate(rendered)?;
                self.unpack(rendered.as_bytes(), Label { place, media_type, ..label })?;
            }
            Kind::Include => self.include(label.locate(text_of(body))?, &label)?,
            Kind::Archive => {
                for (content, label) in label.locate(self.open_archive(body, &label))? {
                    self.unpack(content.as_bytes(), label)?;
                }
            }
            Kind::Unsupported => {
                let what = label.place.last().cloned().unwrap_or_else(|| "the user-data".into());
                let instead = "a node takes cloud-config, scripts and boothooks only";
                self.refused.push(Refusal { what, instead });
            }
        }
        Ok(())
    }

    fn unpack_mime(&mut self, message: Message, mut label: Label) -> Result<()> {
        label.locate(self.check_limits(&label))?;
        if message.media_type().starts_with("multipart/") {
            label.depth += 1;
            return (1..).zip(label.locate(message.parts())?).try_for_each(|(number, part)| {
                self.unpack_mime(part, label.inner(format!("part {number}")))
            });
        }
        let merge_type = message.header("Merge-Type").or(message.header("X-Merge-Type"));
        label.merge_type = merge_type.map(String::from);
        label.filename = message.parameter("Content-Disposition", "filename").map(String::from);
        label.media_type = Some(message.media_type());
        self.unpack(&label.locate(message.content())?, label)
    }

    fn open_archive(&mut self, body: &[u8], outer: &Label) -> Result<Vec<(String, Label)>> {
        let document = Document::parse(body)?;
        let mut entries = Vec::new();
        for (number, entry) in (1..).zip(document.root().items()) {
            let mut label = outer.inner(format!("part {number}"));
            label.media_type = Some("text/plain".into());
            if entry.value.is_object() {
                label.filename = entry.take("filename")?;
                label.merge_type = entry.take("Merge-Type")?;
                let media_type = entry.take::<Option<String>>("type")?;
                label.media_type = media_type.or(Some("text/cloud-config".into()));
                entries.push((entry.take("content")?, label));
            } else {
                entries.push((entry.read()?, label));
            }
        }
        self.refused.extend(document.refusals()?);
        Ok(entries)
    }

    fn include(&mut self, text: &str, outer: &Label) -> Result<()> {
        for (number, line) in (1..).zip(text.lines()) {
            let url =
                line.trim().trim_start_matches("#include-once").trim_start_matches("#include");
            let url = url.trim();
            if url.is_empty() || url.starts_with('#') {
                continue;
            }
            // The URL may hold a signature, so its line stands for it.
            let label = outer.inner(format!("the #include on line {number}"));
            if !url.starts_with("http://") && !url.starts_with("https://") {
                return label.locate(Err(anyhow!("it must be an http:// or https:// URL")));
            }
            let included = label.locate(self.surroundings.include(url))?;
            self.unpack(&included, label)?;
        }
        Ok(())
    }
}

const NO_HEADER: &str = "line 1 is not `#cloud-config`, `#!` or another of cloud-init's headers";
const TOO_LARGE: &str = "it unpacks to over 4 MiB: put large files in the image";

/// Whether `bytes` are meant as user-data, in any wrapping. Only their start is decoded.
pub fn is_user_data(bytes: &[u8]) -> bool {
    let mut start = without_mark(&bytes[..bytes.len().min(START)]).to_vec();
    for _ in 0..MAX_DEPTH {
        if kind_of(&start).is_some() || is_mime(&start) {
            return true;
        }
        let mut inner = Vec::new();
        if is_gzip(&start) {
            // The stream is cut short, so an error is expected.
            let _ = MultiGzDecoder::new(&*start).take(START as u64).read_to_end(&mut inner);
        } else {
            start.retain(|byte| !byte.is_ascii_whitespace());
            inner = from_base64(&start[..start.len() / 4 * 4]).unwrap_or_default();
        }
        if inner.is_empty() {
            break;
        }
        start = without_mark(&inner).into();
    }
    false
}

pub fn gunzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut plain = Vec::new();
    let mut decoder = MultiGzDecoder::new(bytes).take(MAX_UNPACKED as u64 + 1);
    decoder.read_to_end(&mut plain).context("its gzip data is damaged")?;
    ensure!(plain.len() <= MAX_UNPACKED, TOO_LARGE);
    Ok(plain)
}

fn without_mark(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

fn kind_of(bytes: &[u8]) -> Option<Kind> {
    let mut bytes = bytes.trim_ascii_start();
    // YAML formatters put a document marker above the header.
    if let Some(rest) = bytes.strip_prefix(b"---").map(<[u8]>::trim_ascii_start)
        && rest.starts_with(HEADER.as_bytes())
    {
        bytes = rest;
    }
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(32)]).to_lowercase();
    let start = start.replace("template:jinja", "template: jinja");
    KINDS.iter().find(|(_, prefix, _)| start.starts_with(prefix)).map(|(kind, ..)| *kind)
}

fn is_gzip(bytes: &[u8]) -> bool {
    bytes.starts_with(&[0x1f, 0x8b])
}

fn is_mime(bytes: &[u8]) -> bool {
    let start = bytes[..bytes.len().min(START)].trim_ascii_start();
    // The builder asks this of every file, and decoding a binary one is slow.
    start.iter().take(8).all(u8::is_ascii) && {
        let start = Message::parse(start);
        start.header("MIME-Version").is_some() || start.media_type().starts_with("multipart/")
    }
}

fn has_old_mac_line_ends(bytes: &[u8]) -> bool {
    let first = bytes.trim_ascii_start().split(|&byte| byte == b'\n').next();
    first.unwrap_or_default().trim_ascii_end().contains(&b'\r')
}

/// A script may carry binary data, so only a file whose first line ends in CRLF is changed.
fn with_unix_line_ends(bytes: &[u8]) -> Vec<u8> {
    let lines = || bytes.split_inclusive(|&byte| byte == b'\n');
    if !lines().find(|line| *line != b"\n").is_some_and(|line| line.ends_with(b"\r\n")) {
        return bytes.into();
    }
    let unix =
        |line: &[u8]| line.strip_suffix(b"\r\n").map_or(line.into(), |it| [it, b"\n"].concat());
    lines().flat_map(unix).collect()
}
