//! `mounts`, and kimg's own `volumes` and `install`.

use std::fmt;

use anyhow::Result;
use serde::Serialize;

use super::NodePath;
use crate::config::yaml::{Field, FromField, Line, Word};

/// The agent's own memory is below this, and is read before any volume is mounted.
const AGENT_STATE: &str = "/var/lib/kimg";
const MAX_VOLUMES: usize = 256;

/// A line of fstab.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Mount {
    pub source: String,
    pub target: NodePath,
    pub kind: String,
    pub options: String,
    pub pass: String,
}

pub fn mounts(root: &Field) -> Result<Vec<Mount>> {
    let fields = |entry: &Field| -> Result<Vec<Option<String>>> {
        let fields = entry.read::<Vec<Option<String>>>()?.into_iter();
        Ok(fields.map(|text| text.filter(|text| !text.is_empty() && text != "None")).collect())
    };
    let defaults = fields(&root.get("mount_default_fields"))?;
    let mut mounts = Vec::<Mount>::new();
    for entry in root.get("mounts").items() {
        let given = fields(&entry)?;
        let field =
            |index: usize| [&given, &defaults].into_iter().find_map(|it| it.get(index)?.clone());
        let source = field(0).filter(|_| entry.value.is_array()).map(device_path);
        let source = source.ok_or_else(|| entry.invalid("must be a list: [DEVICE, FOLDER, ..]"))?;
        let kind = field(2).unwrap_or("auto".into());
        match field(1) {
            None => mounts.retain(|mount| mount.source != source),
            Some(_) if kind == "swap" || source == "swap" => {
                entry.refuse("the kubelet does not start on a machine that swaps");
            }
            Some(_) if source.starts_with("ephemeral") && !source.contains(':') => {
                entry.refuse("choose the disk by its size or serial number under `volumes`");
            }
            Some(target) => mounts.push(Mount {
                target: mount_point(&entry, NodePath::new(&target))?,
                options: field(3).unwrap_or("defaults,nofail".into()),
                pass: field(5).unwrap_or("2".into()),
                source,
                kind,
            }),
        }
    }
    Ok(mounts)
}

/// `sdb` stands for `/dev/sdb`.
fn device_path(source: String) -> String {
    let is_disk = ["sd", "vd", "hd", "xvd", "sr", "nvme"].iter().any(|it| source.starts_with(it));
    let is_bare = source.chars().all(|c| c.is_ascii_alphanumeric());
    if is_disk && is_bare { format!("/dev/{source}") } else { source }
}

fn mount_point(place: &Field, path: Option<NodePath>) -> Result<NodePath> {
    let state = NodePath::new(AGENT_STATE).expect("a valid path");
    path.filter(|path| !state.is_within(path.as_str())).ok_or_else(|| {
        place.invalid(format!("must mount on a folder that does not hide {AGENT_STATE}"))
    })
}

/// A data disk.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Volume {
    pub mount: NodePath,
    pub disk: DiskChoice,
    pub filesystem: FileSystem,
    pub options: Option<Word>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DiskChoice {
    Path(NodePath),
    Serial(Line),
    /// In lower-case hex, with no prefix.
    Wwn(String),
    /// The least and the most bytes.
    Size(u64, u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FileSystem {
    Ext4,
    Xfs,
}

/// In the order of mounting: a folder comes before those within it.
pub fn volumes(list: &Field) -> Result<Vec<Volume>> {
    let mut volumes = Vec::<Volume>::new();
    for item in list.items() {
        if volumes.len() == MAX_VOLUMES {
            return Err(list.invalid(format!("has over {MAX_VOLUMES} entries")));
        }
        let volume: Volume = item.read()?;
        let is_same_disk = |other: &Volume| {
            other.disk == volume.disk && !matches!(volume.disk, DiskChoice::Size(..))
        };
        if volumes.iter().any(|other| other.mount == volume.mount || is_same_disk(other)) {
            return Err(item.invalid("has the `mount` or the disk of an earlier volume"));
        }
        volumes.push(volume);
    }
    volumes.sort_by(|a, b| a.mount.cmp(&b.mount));
    Ok(volumes)
}

impl FromField for Volume {
    fn from_field(field: &Field) -> Result<Self> {
        let (disk, mount) = (field.read()?, field.get("mount"));
        let filesystem = match field.take::<Option<String>>("filesystem")?.as_deref() {
            None | Some("ext4") => FileSystem::Ext4,
            Some("xfs") => FileSystem::Xfs,
            _ => return Err(field.get("filesystem").invalid("must be ext4 or xfs")),
        };
        let mount = mount_point(&mount, Some(mount.read()?))?;
        Ok(Self { mount, disk, filesystem, options: field.take("options")? })
    }
}

/// Where a machine that runs from an ISO or a netboot is to put its image.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Install {
    pub disk: DiskChoice,
    /// Any text. It lets a disk that holds data be overwritten, once.
    pub wipe: Option<String>,
}

impl FromField for Install {
    fn from_field(field: &Field) -> Result<Self> {
        // `wipe: false` must not be taken for a word.
        let is_word = |text: &str| {
            let switches =
                ["", "0", "1", "true", "false", "yes", "no", "on", "off", "never", "none"];
            (!switches.contains(&&*text.trim().to_lowercase())).then(|| text.trim().to_owned())
        };
        let (wipe, what) = (field.get("wipe"), "a word not used before, such as today's date");
        let wipe = wipe.is_given().then(|| wipe.text_as(what, is_word)).transpose()?;
        Ok(Self { disk: field.read()?, wipe })
    }
}

impl FromField for DiskChoice {
    fn from_field(field: &Field) -> Result<Self> {
        let [serial, wwn, size] = ["serial", "wwn", "size"].map(|key| field.get(key));
        let choices = [
            field.take::<Option<_>>("path")?.map(Self::Path),
            serial.is_given().then(|| read_serial(&serial)).transpose()?,
            wwn.is_given().then(|| read_wwn(&wwn)).transpose()?,
            size.is_given().then(|| size.text_as(SIZES, size_range)).transpose()?,
        ];
        match <[_; 1]>::try_from(Vec::from_iter(choices.into_iter().flatten())) {
            Ok([disk]) => Ok(disk),
            Err(_) => Err(field.invalid("must have one of `path`, `serial`, `wwn` and `size`")),
        }
    }
}

/// Unquoted, `1234E5` or `0x1F` is a number to YAML, and its spelling is lost.
fn read_serial(field: &Field) -> Result<DiskChoice> {
    if field.value.is_number() {
        return Err(field.invalid("must be in quotes"));
    }
    field.read().map(DiskChoice::Serial)
}

/// Unquoted, `0x5000…` is a number to YAML, and its digits are lost.
fn read_wwn(field: &Field) -> Result<DiskChoice> {
    let parse = |text: &str| (!field.value.is_number()).then(|| DiskChoice::wwn(text));
    field.text_as("in quotes", parse)
}

const SIZES: &str = "a size with its unit, as in 100GiB, or a range, as in 1TB.. or 50GB..2TB";

/// One size allows 2% either way, since a disk is rarely just as large as its label says.
fn size_range(text: &str) -> Option<DiskChoice> {
    let end = |text: &str, open| if text.trim().is_empty() { Some(open) } else { bytes(text) };
    let (least, most) = match text.split_once("..") {
        Some((least, most)) => (end(least, 1)?, end(most, u64::MAX)?),
        None => bytes(text).map(|size| (size - size / 50, size.saturating_add(size / 50)))?,
    };
    (least <= most).then_some(DiskChoice::Size(least, most))
}

fn bytes(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
    let unit = unit.trim().to_lowercase();
    let (scale, base) = unit.split_at_checked(1)?;
    let base: f64 = match base {
        "" | "i" | "ib" => 1024.0,
        "b" => 1000.0,
        _ => return None,
    };
    let scale = base.powi("mgt".find(scale)? as i32 + 2);
    Some((number.trim().parse::<f64>().ok()? * scale) as u64).filter(|&size| size > 0)
}

impl DiskChoice {
    pub fn wwn(text: &str) -> Self {
        let text = text.trim().to_lowercase();
        let bare = ["0x", "naa.", "eui."].iter().find_map(|prefix| text.strip_prefix(prefix));
        Self::Wwn(bare.unwrap_or(&text).into())
    }
}

impl fmt::Display for DiskChoice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Path(path) => write!(f, "the disk {}", path.as_str()),
            Self::Serial(serial) => write!(f, "the disk with serial number {serial}"),
            Self::Wwn(wwn) => write!(f, "the disk with WWN {wwn}"),
            Self::Size(least, u64::MAX) => write!(f, "a blank disk of {} MiB or more", least >> 20),
            Self::Size(least, most) => {
                write!(f, "a blank disk of {} to {} MiB", least >> 20, most >> 20)
            }
        }
    }
}
