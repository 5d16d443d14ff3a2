//! Decides where the metadata is, from the machine alone. The network is never probed.

use std::fmt;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use kimg_firstboot::layout::SEED_FOLDER;
use serde::{Deserialize, Serialize};

use crate::system;

/// A variable of the agent's that holds what would follow `ds=`.
const VARIABLE: &str = "KIMG_DATASOURCE";
/// Holds the same, on a disk that was installed from a netboot.
pub const INSTALLED_SETTING: &str = "/var/lib/kimg/datasource.v1";
const CLOUD_SERVICE: &str = "http://169.254.169.254";

const SEED_FOLDERS: [&str; 3] =
    [SEED_FOLDER, "/var/lib/cloud/seed/nocloud", "/var/lib/cloud/seed/nocloud-net"];
const LABELS: [(&str, Platform); 4] = [
    ("cidata", Platform::NoCloud),
    ("CIDATA", Platform::NoCloud),
    ("config-2", Platform::OpenStack),
    ("CONFIG-2", Platform::OpenStack),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Platform {
    NoCloud,
    OpenStack,
    Ec2,
    Gce,
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    Folder(String),
    Volume(String),
    Url(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Datasource {
    pub platform: Platform,
    pub place: Place,
    /// From `h=` and `i=`, for a seed that gives neither.
    pub hostname: Option<String>,
    pub instance_id: Option<String>,
    /// From `ca=`: the one authority to trust, as DER in base64url. `kimg serve` sets it.
    pub authority: Option<String>,
    /// From `claim=`: a secret by which that server knows this disk from any other.
    pub claim: Option<String>,
}

impl Datasource {
    /// Whether this is a cloud's own service, and not a stand-in for it.
    pub fn is_cloud_service(&self) -> bool {
        self.place == Place::Url(CLOUD_SERVICE.into())
    }
}

#[derive(Default)]
pub struct Clues {
    variable: Option<String>,
    command_line: String,
    vendor: String,
    product: String,
    serial: String,
    uuid: String,
    hypervisor_uuid: String,
}

impl Clues {
    pub fn gather() -> Self {
        let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default().trim().to_owned();
        let installed = || std::fs::read_to_string(INSTALLED_SETTING).ok();
        let variable = std::env::var(VARIABLE).ok().or_else(installed);
        if system::in_container() {
            // The kernel's command line and the firmware's strings describe the host.
            return Self { variable, ..Self::default() };
        }
        let dmi = |name| read(&format!("/sys/class/dmi/id/{name}"));
        Self {
            variable,
            command_line: read("/proc/cmdline"),
            vendor: dmi("sys_vendor"),
            product: dmi("product_name"),
            serial: dmi("product_serial"),
            uuid: dmi("product_uuid").to_lowercase(),
            hypervisor_uuid: read("/sys/hypervisor/uuid").to_lowercase(),
        }
    }

    /// What follows `ds=`.
    pub fn setting(&self) -> &str {
        // The last counts, since a netboot adds its own after the image's.
        let words = self.serial.split_whitespace().chain(self.command_line.split_whitespace());
        let mut settings = words.filter_map(|word| {
            word.trim_matches(['"', '\'']).trim_start_matches("ci.").strip_prefix("ds=")
        });
        self.variable
            .as_deref()
            .or(settings.next_back())
            .unwrap_or_default()
            .trim_matches(['"', '\''])
    }

    /// `None` means a seed that has not appeared yet.
    pub fn datasource(&self, exists: impl Fn(&Path) -> bool) -> Result<Option<Datasource>> {
        let mut options = self.setting().split(';');
        let named = platform_called(options.next().unwrap_or_default())?;
        let option = |names: &[&str]| {
            let mut pairs = options.clone().filter_map(|option| option.split_once('='));
            pairs.find(|(name, _)| names.contains(name)).map(|(_, value)| value.to_owned())
        };

        let folders = SEED_FOLDERS.map(|path| (Platform::NoCloud, Place::Folder(path.into())));
        let volumes = LABELS.map(|(label, platform)| {
            (platform, Place::Volume(format!("/dev/disk/by-label/{label}")))
        });
        let is_there = |(platform, place): &(Platform, Place)| {
            let (Place::Folder(path) | Place::Volume(path) | Place::Url(path)) = place;
            named.is_none_or(|named| named == *platform) && exists(Path::new(path))
        };
        let service = |platform| (platform, Place::Url(CLOUD_SERVICE.into()));
        let found = match (named, option(&["s", "seedfrom"])) {
            (Some(platform), Some(seed)) => Some((platform, place_at(&seed)?)),
            (None, Some(seed)) => self.cloud().zip(Some(place_at(&seed)?)),
            (Some(cloud @ (Platform::Ec2 | Platform::Gce)), None) => Some(service(cloud)),
            _ => {
                let cloud = self.cloud().filter(|_| named.is_none()).map(service);
                folders.into_iter().chain(volumes).find(is_there).or(cloud)
            }
        };
        Ok(found.map(|(platform, place)| Datasource {
            platform,
            place,
            hostname: option(&["h", "local-hostname"]),
            instance_id: option(&["i", "instance-id"]),
            authority: option(&["ca"]),
            claim: option(&["claim"]),
        }))
    }

    fn cloud(&self) -> Option<Platform> {
        // Some firmware swaps the bytes of a UUID's first field. As one random UUID in 4096 starts
        // so too, the serial number must agree.
        let has_ec2_uuid = self.uuid.starts_with("ec2")
            || self.uuid.get(6..8) == Some("ec") && self.uuid.get(4..5) == Some("2");
        let is_ec2 = self.vendor == "Amazon EC2"
            || self.hypervisor_uuid.starts_with("ec2")
            || has_ec2_uuid && self.serial.to_lowercase().starts_with("ec2");
        let is_gce =
            self.product == "Google Compute Engine" || self.serial.starts_with("GoogleCloud-");
        [(is_ec2, Platform::Ec2), (is_gce, Platform::Gce)]
            .into_iter()
            .find(|it| it.0)
            .map(|it| it.1)
    }
}

fn platform_called(name: &str) -> Result<Option<Platform>> {
    Ok(Some(match &*name.to_lowercase() {
        "" => return Ok(None),
        "nocloud" | "nocloud-net" => Platform::NoCloud,
        "configdrive" | "openstack" => Platform::OpenStack,
        "ec2" => Platform::Ec2,
        "gce" => Platform::Gce,
        _ => bail!("`ds=` must be followed by nocloud, configdrive, ec2 or gce"),
    }))
}

fn place_at(seed: &str) -> Result<Place> {
    ensure!(!seed.contains("__dmi."), "`s=` takes no `__dmi.` variables: write the value out");
    if seed.starts_with("http://") || seed.starts_with("https://") {
        return Ok(Place::Url(seed.into()));
    }
    let path = seed.trim_start_matches("file://");
    ensure!(
        path.starts_with('/'),
        "`s=` must be followed by an http:// or https:// URL, or a path"
    );
    Ok(Place::Folder(path.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(clues: Clues, present: &str) -> Option<(Platform, Place)> {
        let source = clues.datasource(|path| path == Path::new(present)).unwrap();
        source.map(|source| (source.platform, source.place))
    }

    #[test]
    fn clouds_are_known_by_their_firmware() {
        let cloud = |clues| found(clues, "").map(|(platform, _)| platform);
        let firmware = |uuid: &str, serial: &str| {
            cloud(Clues { uuid: uuid.into(), serial: serial.into(), ..Clues::default() })
        };
        assert_eq!(firmware("ec2e1916-9099", "EC2E1916-9099"), Some(Platform::Ec2));
        assert_eq!(firmware("16192eec-9990", "ec2e1916-9099"), Some(Platform::Ec2));
        assert_eq!(firmware("ec2e1916-9099", "Not Specified"), None);
        assert_eq!(firmware("", "GoogleCloud-0A1B"), Some(Platform::Gce));
        assert_eq!(
            cloud(Clues { vendor: "Amazon EC2".into(), ..Clues::default() }),
            Some(Platform::Ec2)
        );
    }

    #[test]
    fn a_setting_comes_before_a_seed_and_a_seed_before_the_firmware() {
        let drive = "/dev/disk/by-label/config-2";
        let on_gce = |command_line: &str| Clues {
            command_line: command_line.into(),
            product: "Google Compute Engine".into(),
            ..Clues::default()
        };
        assert_eq!(
            found(on_gce("ro"), drive),
            Some((Platform::OpenStack, Place::Volume(drive.into())))
        );
        assert_eq!(found(on_gce("ro ds=nocloud"), drive), None);
        let set = found(on_gce("ro \"ds=Ec2;s=http://192.0.2.1\" quiet"), drive);
        assert_eq!(set, Some((Platform::Ec2, Place::Url("http://192.0.2.1".into()))));
        assert!(on_gce("ds=azure").datasource(|_| true).is_err());
    }

    #[test]
    fn the_serial_number_can_name_a_seed() {
        let serial = "ds=nocloud-net;h=one;s=file:///seed/;i=i-1".into();
        let source = Clues { serial, ..Clues::default() }.datasource(|_| false).unwrap().unwrap();
        assert_eq!(source.place, Place::Folder("/seed/".into()));
        assert_eq!(
            (source.hostname.unwrap(), source.instance_id.unwrap()),
            ("one".into(), "i-1".into())
        );
    }

    #[test]
    fn fuzzing_the_command_line() {
        kimg_fuzz::text(
            &["quiet 'ci.ds=nocloud;s=file:///a/%s;h=b;i=c' ds=ec2;s=http://a.test"],
            |text| {
                let clues =
                    Clues { command_line: text.into(), uuid: text.into(), ..Clues::default() };
                clues.datasource(|_| false).is_ok()
            },
        );
    }
}
