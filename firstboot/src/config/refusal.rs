//! What metadata asks for and a node does not do, with what does it instead.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Refusal {
    /// A key's path in backquotes, or a part of the user-data.
    pub what: String,
    pub instead: &'static str,
}

/// Keys, and what to do in their place.
const ALTERNATIVES: [(&str, &str); 13] = [
    ("packages snap drivers", "list packages under `[debian] packages` in the recipe"),
    (
        "package_update package_upgrade package_reboot_if_required apt_update apt_upgrade",
        "run `kimg lock --update` on the recipe, and build a new image",
    ),
    (
        "apt apt_pipelining apt_sources apk_repos yum_repos zypper",
        "name repositories under `[debian] repositories` in the recipe",
    ),
    (
        "ansible chef puppet salt_minion mcollective debconf_selections lxd",
        "configure the image with a `[[step]]` in the recipe",
    ),
    ("locale locale_configfile timezone keyboard rsyslog", "add its `[[file]]` to the recipe"),
    ("disk_setup fs_setup device_aliases", "list data disks under `volumes`"),
    ("growpart resize_rootfs", "the state partition grows by itself"),
    ("swap", "the kubelet does not start on a machine that swaps"),
    ("password chpasswd", "give a user under `users` a `hashed_passwd` and `lock_passwd: false`"),
    ("ssh_import_id", "list the keys themselves under `ssh_authorized_keys`"),
    ("network resolv_conf manage_resolv_conf", "put it in the seed's `network-config`"),
    ("datasource datasource_list", "set `ds=` under `[kernel] cmdline` in the recipe"),
    ("phone_home power_state final_message", "do it in `runcmd`"),
];

impl Refusal {
    pub const UNKNOWN: &str = "kimg does not know it: check its spelling, or leave it out";

    pub fn instead_of(key: &str) -> &'static str {
        let key = key.replace('-', "_");
        let found = ALTERNATIVES.iter().find(|(keys, _)| keys.split(' ').any(|it| it == key));
        found.map_or(Self::UNKNOWN, |(_, instead)| instead)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} has no effect: {}", self.what, self.instead)
    }
}
