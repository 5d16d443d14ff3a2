//! The firmware's variables.

use std::path::Path;

use anyhow::Result;

use crate::system;

pub const FOLDER: &str = "/sys/firmware/efi/efivars";

/// A variable's file begins with these: it is lasting, and seen before and after the boot.
const ATTRIBUTES: [u8; 4] = 7u32.to_le_bytes();

/// The path of its file.
pub struct Variable(String);

impl Variable {
    pub fn of_firmware(name: &str) -> Self {
        Self(format!("{FOLDER}/{name}-8be4df61-93ca-11d2-aa0d-00e098032b8c"))
    }

    /// Of systemd-boot, or the UKI's stub.
    pub fn of_loader(name: &str) -> Self {
        Self(format!("{FOLDER}/{name}-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f"))
    }

    pub fn of_kimg(name: &str) -> Self {
        Self(format!("{FOLDER}/{name}-6b696d67-7661-4172-8d1e-5b0c7a3f9e03"))
    }

    pub fn exists(&self) -> bool {
        Path::new(&self.0).exists()
    }

    pub fn read(&self) -> Result<Option<Vec<u8>>> {
        let file = system::read_if_present(&self.0)?;
        Ok(file.map(|bytes| bytes.into_iter().skip(ATTRIBUTES.len()).collect()))
    }

    /// The firmware's flash wears, so nothing is written twice.
    pub fn write(&self, value: &[u8]) -> Result<()> {
        if self.read()?.as_deref() != Some(value) {
            fs_err::write(&self.0, [&ATTRIBUTES, value].concat())?;
        }
        Ok(())
    }

    pub fn remove(&self) -> Result<()> {
        system::run("chattr", &["-i", &self.0])?;
        system::remove(&self.0)
    }
}
