//! Makes a container look enough like a machine, and keeps it from the host's kernel settings.

use std::fs::File;

use anyhow::Result;
use kimg_firstboot::image::verity::Verity;
use kimg_firstboot::layout::{CONTAINER_ESP, CONTAINER_SLOTS, STATE};
use kimg_firstboot::pki::random;
use nix::mount::MsFlags;

use super::remount;
use crate::slots;
use crate::system::{self, PUBLIC, kernel_argument};

/// The kubelet stops unless it finds these values or can write them.
const KUBELET_SETTINGS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

pub fn prepare(arguments: &[&str]) -> Result<()> {
    system::write(system::CONTAINER_ARGUMENTS, arguments.join(" "), PUBLIC)?;

    // The runtime has made all of /proc/sys read-only. These settings are the container's own.
    remount("/proc/sys/net", "/proc/sys/net", MsFlags::MS_BIND)?;
    remount("", "/proc/sys/net", MsFlags::MS_BIND | MsFlags::MS_REMOUNT)?;

    let boot_id = uuid::Builder::from_random_bytes(random()).into_uuid().to_string();
    for (name, value) in KUBELET_SETTINGS.into_iter().chain([("kernel/random/boot_id", &*boot_id)])
    {
        let stand_in = format!("/run/kimg/sysctl/{name}");
        system::write(&stand_in, format!("{value}\n"), PUBLIC)?;
        remount(&stand_in, &format!("/proc/sys/{name}"), MsFlags::MS_BIND)?;
    }
    // The kubelet insists on opening the kernel's log.
    fs_err::os::unix::fs::symlink("null", "/dev/kmsg")?;
    announce_slots()
}

/// `kimg run` gives a node these. Under another runtime it has none, and cannot be upgraded.
fn announce_slots() -> Result<()> {
    let (esp, [a, b]) =
        (format!("{STATE}/{CONTAINER_ESP}"), CONTAINER_SLOTS.map(|it| format!("{STATE}/{it}")));
    for slot in [&a, &b] {
        fs_err::OpenOptions::new().append(true).create(true).open(slot)?;
    }
    let root = kernel_argument(Verity::ARGUMENT).and_then(|it| it.parse::<Verity>()).ok();
    let holds_root = |slot: &&String| {
        root.zip(File::open(slot).ok()).is_some_and(|(root, it)| root.is_in(&it, 0))
    };
    slots::announce(&esp, [&a, &b], [&a, &b].iter().position(holds_root))
}
