//! The small values of a recipe, each checked as it is read.

use std::fmt;
use std::ops::Deref;

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

/// Declares text that has passed `check`, which may also tidy it.
macro_rules! checked_text {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[derive(schemars::JsonSchema)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl TryFrom<String> for $name {
            type Error = anyhow::Error;

            fn try_from(text: String) -> Result<Self> {
                let check: fn(&str) -> Result<String> = $check;
                check(text.trim()).map(Self)
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}
pub(super) use checked_text;

/// Accepts letters, digits and `others`, but no start that a program could take for an option.
fn word(text: &str, what: &str, others: &str) -> Result<String> {
    let fits = text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c));
    ensure!(
        fits && (1..=200).contains(&text.len()) && !text.starts_with(['-', '.']),
        "{text:?} is not {what}: use up to 200 letters, digits and `{others}`, from a letter or digit"
    );
    Ok(text.to_owned())
}

checked_text!(
    /// Safe as a file name, and as a word in a configuration file.
    Name,
    |text| word(text, "a name", "._-")
);
checked_text!(UnitName, |text| {
    let unit = word(text, "a systemd unit", "._-:@\\")?;
    let kinds = "service socket target timer path mount automount swap slice";
    let has_kind = kinds.split(' ').any(|kind| unit.ends_with(&format!(".{kind}")));
    Ok(if has_kind { unit } else { unit + ".service" })
});
checked_text!(
    /// A suite or component of an apt repository.
    AptWord,
    |text| if matches!(text, "/" | "./") {
        Ok(text.into())
    } else {
        word(text, "a suite", "._-/+")
    }
);
checked_text!(
    /// `name`, `name=version` or `name=version*`.
    PackageSpec,
    |text| word(text, "a package or package=version", ".+-~:=*_")
);
checked_text!(PackageVersion, |text| word(text, "a version", ".+-~:"));
checked_text!(
    /// One or more kernel arguments.
    KernelArgument,
    |text| {
        ensure!(!text.contains(char::is_control), "{text:?} holds a control character");
        ensure!(
            text.is_ascii(),
            "{text:?} holds a curly quote, or something else that is not ASCII"
        );
        ensure!(text.matches('"').count() % 2 == 0, "{text:?} leaves a quote open");
        Ok(text.to_owned())
    }
);

impl PackageSpec {
    pub fn name(&self) -> &str {
        self.split('=').next().unwrap_or_default()
    }

    pub fn version(&self) -> Option<&str> {
        self.split_once('=').map(|(_, version)| version)
    }
}

/// An HTTP or HTTPS address with no login, and so safe to write into a lock.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Url")]
#[schemars(with = "String")]
pub struct WebUrl(Url);

impl TryFrom<Url> for WebUrl {
    type Error = anyhow::Error;

    fn try_from(url: Url) -> Result<Self> {
        let is_web = matches!(url.scheme(), "http" | "https");
        ensure!(is_web, "a URL starts with https:// or http://; use `source` for a local file");
        let is_public = url.username().is_empty() && url.password().is_none();
        ensure!(is_public, "this URL holds a login, which would end up in the lock and the SBOM");
        Ok(Self(url))
    }
}

impl WebUrl {
    pub fn decoded_path(&self) -> String {
        percent_encoding::percent_decode_str(self.path()).decode_utf8_lossy().into_owned()
    }

    pub fn file_name(&self) -> String {
        self.decoded_path().rsplit('/').next().unwrap_or_default().to_owned()
    }

    /// For what is published with an image: a query may hold a token.
    pub fn without_query(&self) -> &str {
        &self.0[..url::Position::AfterPath]
    }
}

impl Deref for WebUrl {
    type Target = Url;

    fn deref(&self) -> &Url {
        &self.0
    }
}

impl fmt::Display for WebUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Permission bits. Always text, since the integer 755 is not the mode 0755.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "toml::Value", into = "String")]
#[schemars(with = "String")]
pub struct Mode(pub u16);

impl TryFrom<toml::Value> for Mode {
    type Error = anyhow::Error;

    fn try_from(value: toml::Value) -> Result<Self> {
        let bits = value.as_str().and_then(|text| u16::from_str_radix(text.trim(), 8).ok());
        let bits = bits.filter(|bits| *bits <= 0o7777);
        bits.map(Self).context("a mode is octal digits in quotes, like \"0755\"")
    }
}

impl From<Mode> for String {
    fn from(Mode(bits): Mode) -> Self {
        format!("{bits:04o}")
    }
}

/// A number of bytes, written like `"4GiB"`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Size(pub u64);

impl TryFrom<String> for Size {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let units = [("GiB", 30), ("MiB", 20)];
        let bytes = units.into_iter().find_map(|(unit, shift)| {
            Some(u64::from(text.trim().strip_suffix(unit)?.trim().parse::<u32>().ok()?) << shift)
        });
        bytes.map(Self).context("a size is a whole number of MiB or GiB, like \"4GiB\"")
    }
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
#[schemars(extend("enum" = ["amd64", "arm64", "x86_64", "aarch64"]))]
pub enum Arch {
    #[default]
    #[serde(alias = "x86_64")]
    Amd64,
    #[serde(alias = "aarch64")]
    Arm64,
}

/// What each ecosystem calls an architecture.
pub struct ArchNames {
    /// OCI's name is the same.
    pub debian: &'static str,
    pub conda: &'static str,
    pub efi: &'static str,
    pub triplet: &'static str,
    pub elf_machine: u16,
    pub ld_cache_flags: u32,
}

impl Arch {
    pub fn names(self) -> ArchNames {
        match self {
            Self::Amd64 => ArchNames {
                debian: "amd64",
                conda: "linux-64",
                efi: "x64",
                triplet: "x86_64-linux-gnu",
                elf_machine: 62,
                ld_cache_flags: 0x0303,
            },
            Self::Arm64 => ArchNames {
                debian: "arm64",
                conda: "linux-aarch64",
                efi: "aa64",
                triplet: "aarch64-linux-gnu",
                elf_machine: 183,
                ld_cache_flags: 0x0a03,
            },
        }
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    clap::ValueEnum,
    JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// A UEFI disk
    Raw,
    /// The same, for QEMU and OpenStack
    Qcow2,
    /// The same, as Compute Engine imports it
    Gce,
    /// A disc or USB stick to install from
    Iso,
    /// The files for a netboot
    Pxe,
    /// For `kimg cluster upgrade`
    Update,
    /// An OCI image archive
    Oci,
    /// A tar of the root
    Rootfs,
}
