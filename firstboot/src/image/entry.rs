//! systemd-boot's entries. It starts the one with the highest number that has not used up its try.

use std::path::Path;

use anyhow::Result;

use super::ImageId;

const FOLDER: &str = "loader/entries";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Credit {
    Kept,
    OneTry,
    Spent,
}

impl Credit {
    fn suffix(self) -> &'static str {
        match self {
            Self::Kept => "",
            Self::OneTry => "+1",
            Self::Spent => "+0-1",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub number: u32,
    pub image: ImageId,
    pub credit: Credit,
}

impl Entry {
    pub fn first(image: ImageId) -> Self {
        Self { number: 1, image, credit: Credit::Kept }
    }

    /// Within the ESP.
    pub fn path(&self) -> String {
        format!("{FOLDER}/kimg-{}-{}{}.conf", self.number, self.image, self.credit.suffix())
    }

    pub fn text(&self) -> String {
        format!("title kimg {}\nefi /{}\n", self.image, self.image.uki_path())
    }

    /// The one that would be started comes last.
    pub fn all(esp: &Path) -> Result<Vec<Self>> {
        let mut entries = Vec::new();
        for file in fs_err::read_dir(esp.join(FOLDER))? {
            entries.extend(Self::named(&file?.file_name().to_string_lossy()));
        }
        entries.sort_by_key(|entry| (entry.credit != Credit::Spent, entry.number));
        Ok(entries)
    }

    fn named(file: &str) -> Option<Self> {
        let (number, rest) = file.strip_circumfix("kimg-", ".conf")?.split_once('-')?;
        let (image, suffix) = rest.split_at(rest.find('+').unwrap_or(rest.len()));
        let mut credits = [Credit::Kept, Credit::OneTry, Credit::Spent].into_iter();
        let credit = credits.find(|credit| credit.suffix() == suffix)?;
        Some(Self { number: number.parse().ok()?, image: image.parse().ok()?, credit })
    }

    pub fn change(self, esp: &Path, credit: Credit) -> Result<()> {
        Ok(fs_err::rename(esp.join(self.path()), esp.join(Self { credit, ..self }.path()))?)
    }
}
