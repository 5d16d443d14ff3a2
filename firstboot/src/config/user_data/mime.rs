//! MIME's framing. A mail library would bring every character set's tables into the agent.

use anyhow::{Context, Result, anyhow, bail, ensure};
use quoted_printable::ParseMode;

use crate::config::yaml::from_base64;

pub struct Message<'a> {
    /// One to a line.
    headers: String,
    body: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn parse(bytes: &'a [u8]) -> Self {
        let lines = lines(bytes).take_while(|line| !line.trim_ascii().is_empty());
        let (headers, rest) = bytes.split_at(lines.map(<[u8]>::len).sum());
        let blank_line = self::lines(rest).next().unwrap_or_default();
        let headers = String::from_utf8_lossy(headers).replace('\r', "").replace('\t', " ");
        Self { headers: headers.replace("\n ", " "), body: &rest[blank_line.len()..] }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.headers.lines().filter_map(|line| line.split_once(':'));
        Some(headers.find(|(key, _)| key.eq_ignore_ascii_case(name))?.1.trim())
    }

    pub fn parameter(&self, header: &str, name: &str) -> Option<&str> {
        let mut parameters = self.header(header)?.split(';').filter_map(|it| it.split_once('='));
        let (_, value) = parameters.find(|(key, _)| key.trim().eq_ignore_ascii_case(name))?;
        Some(value.trim().trim_matches('"'))
    }

    pub fn media_type(&self) -> String {
        let name = self.header("Content-Type").and_then(|value| value.split(';').next());
        name.unwrap_or("text/plain").trim().to_lowercase()
    }

    /// A message that was cut short is an error, since its last part may still parse.
    pub fn parts(&self) -> Result<Vec<Message<'a>>> {
        let boundary = self.parameter("Content-Type", "boundary");
        let delimiter = format!("--{}", boundary.context("its Content-Type has no boundary")?);
        let (mut parts, mut start, mut offset) = (Vec::new(), None, 0);
        for line in lines(self.body) {
            if let Some(end @ (b"" | b"--")) =
                line.trim_ascii_end().strip_prefix(delimiter.as_bytes())
            {
                if let Some(start) = start {
                    // The line end before a delimiter is part of the delimiter.
                    let part: &[u8] = &self.body[start..offset];
                    let part = part.strip_suffix(b"\n").unwrap_or(part);
                    parts.push(Message::parse(part.strip_suffix(b"\r").unwrap_or(part)));
                }
                if end == b"--" {
                    return Ok(parts);
                }
                start = Some(offset + line.len());
            }
            offset += line.len();
        }
        // AWS's own example is often copied without the last two dashes.
        if !parts.is_empty() && start.is_some_and(|at| self.body[at..].trim_ascii().is_empty()) {
            return Ok(parts);
        }
        bail!("it lacks its last MIME boundary, which ends in `--`: was it cut short?")
    }

    pub fn content(&self) -> Result<Vec<u8>> {
        let is_header = |line: &str| !line.starts_with('#') && line.contains(':');
        ensure!(self.headers.lines().all(is_header), "a blank line must follow its MIME headers");
        let encoding = self.header("Content-Transfer-Encoding").unwrap_or_default();
        let content = match &*encoding.to_lowercase() {
            "base64" => from_base64(self.body),
            "quoted-printable" => quoted_printable::decode(self.body, ParseMode::Robust).ok(),
            _ => Some(self.body.into()),
        };
        content.ok_or_else(|| anyhow!("its transfer encoding is damaged"))
    }
}

fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|&byte| byte == b'\n')
}
