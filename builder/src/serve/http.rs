//! As much of HTTP as firmware, iPXE and the agent speak: one request to a connection.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Result, ensure};
use kimg_firstboot::layout::CLAIM_HEADER;

/// For the head and the body together.
const MAX_REQUEST: usize = 16 << 10;

pub struct Request {
    pub method: String,
    pub path: String,
    pub claim: Option<String>,
    pub body: String,
}

impl Request {
    pub fn read(stream: &mut impl Read) -> Result<Self> {
        let (mut buffer, mut len) = (vec![0; MAX_REQUEST], 0);
        loop {
            let count = stream.read(&mut buffer[len..])?;
            ensure!(count > 0, "the request is cut short, or too long");
            len += count;
            if let Some(request) = Self::parse(&buffer[..len])? {
                return Ok(request);
            }
        }
    }

    /// `None` until it is whole.
    fn parse(bytes: &[u8]) -> Result<Option<Self>> {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(start) = head.parse(bytes)? else { return Ok(None) };
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let header = |name| {
            head.headers
                .iter()
                .find(|it| it.name.eq_ignore_ascii_case(name))
                .map(|it| text(it.value))
        };
        let len = header("content-length").map_or(Ok(0), |len| len.parse())?;
        Ok(bytes[start..].get(..len).map(|body| Self {
            method: head.method.unwrap_or_default().into(),
            path: head.path.unwrap_or_default().into(),
            claim: header(CLAIM_HEADER),
            body: text(body),
        }))
    }

    fn send_head(&self, out: &mut impl Write, status: &str, len: u64) -> Result<bool> {
        // UEFI starts only what has this type.
        let kind = if self.path.ends_with(".efi") { "efi" } else { "octet-stream" };
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: application/{kind}\r\nContent-Length: {len}\r\n\
             Connection: close\r\n\r\n"
        );
        out.write_all(head.as_bytes())?;
        Ok(self.method != "HEAD")
    }

    pub fn answer(&self, out: &mut impl Write, reply: Reply) -> Result<()> {
        let (status, text) = match reply {
            Reply::Text(text) => ("200 OK", text),
            Reply::Absent => ("404 Not Found", String::new()),
            Reply::Refused => ("403 Forbidden", String::new()),
        };
        if self.send_head(out, status, text.len() as u64)? {
            out.write_all(text.as_bytes())?;
        }
        Ok(out.flush()?)
    }

    /// The kernel sends it straight from its cache. Many may send one open file at once.
    pub fn answer_with_file(&self, mut out: &TcpStream, file: &File) -> Result<()> {
        let (len, mut offset) = (file.metadata()?.len(), 0);
        let has_body = self.send_head(&mut out, "200 OK", len)?;
        while has_body && (offset as u64) < len {
            let sent = nix::sys::sendfile::sendfile(out, file, Some(&mut offset), 2 << 20)?;
            ensure!(sent > 0, "the file has shrunk");
        }
        Ok(())
    }
}

pub enum Reply {
    Text(String),
    Absent,
    Refused,
}
