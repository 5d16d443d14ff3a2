//! From the kernel's hand-over to a verified root with its state mounted.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use kimg_firstboot::image::verity::Verity;
use kimg_firstboot::layout::{INITRD_MODULES, NETBOOT_IMAGE, STATE};
use nix::errno::Errno;
use nix::kmod::{ModuleInitFlags, finit_module};
use nix::mount::MsFlags;
use uuid::Uuid;

use super::choose::{Choice, choose};
use super::disk::Disk;
use super::medium::{Medium, loop_device};
use super::{mount, remount, slot_size, state, verity};
use crate::efi::{self, Variable};
use crate::slots;
use crate::step::{Poll, Reported, Step, step};
use crate::system::kernel_argument;

const NEW_ROOT: &str = "/sysroot";

/// How long no new disk must have appeared before one is taken to have no twin.
const SETTLING: Duration = Duration::from_secs(1);
/// The same, where the firmware may have started an ISO: a BMC's virtual drive is slow to appear.
const SETTLING_IN_DOUBT: Duration = Duration::from_secs(10);

const API_FILE_SYSTEMS: [(&str, &str, &str); 4] = [
    ("devtmpfs", "/dev", "mode=755"),
    ("proc", "/proc", ""),
    ("sysfs", "/sys", ""),
    ("tmpfs", "/run", "mode=755,size=20%"),
];

pub fn prepare() -> Result<(), Reported> {
    // Until these are mounted, no more than the last console can be found.
    let mounted = API_FILE_SYSTEMS
        .into_iter()
        .try_for_each(|(kind, path, options)| mount(kind, kind, path, MsFlags::MS_NOSUID, options));
    let (own_disk, slot, verity) = step("disk", |step| {
        mounted?;
        load_modules(step)?;
        let verity: Verity = kernel_argument(Verity::ARGUMENT)?.parse()?;
        let medium = if Path::new(NETBOOT_IMAGE).exists() {
            let device = loop_device(NETBOOT_IMAGE, 0)?;
            fs_err::remove_file(NETBOOT_IMAGE)?;
            device
        } else {
            let mut disk = find_disk(step)?;
            if !disk.is_iso {
                let slot = take_slot(&mut disk, &verity)?;
                return Ok((Some(disk), slot, verity));
            }
            disk.device
        };
        Ok((None, loop_device(&medium, Medium::adopt(&medium)?.slot.start)?, verity))
    })?;
    step("root", |_| {
        mount("erofs", &verity::open(&slot, &verity)?, NEW_ROOT, MsFlags::MS_RDONLY, "")?;
        switch_root()
    })?;
    step("state", |step| match own_disk {
        Some(mut disk) => state::mount_partition(step, &mut disk),
        None => mount("tmpfs", "tmpfs", STATE, MsFlags::empty(), "mode=755"),
    })
}

/// Lays out the disk, and gives the device of the slot that holds the root.
fn take_slot(disk: &mut Disk, root: &Verity) -> Result<String> {
    let running = disk.slot_holding(root)?;
    disk.lay_out(slot_size()?)?;
    let partitions = disk.table.partitions.iter().take(1).chain(disk.table.slots());
    let devices: Vec<_> = partitions.map(|it| disk.partition_device(it.number)).collect();
    let [esp, a, b] = &devices[..] else { bail!("{} does not have two slots", disk.device) };
    slots::announce(esp, [a, b], Some(running))?;
    Ok([a, b][running].clone())
}

fn load_modules(step: &Step) -> Result<()> {
    if !Path::new(INITRD_MODULES).exists() {
        return Ok(());
    }
    let modules = fs_err::read_dir(INITRD_MODULES)?.map(|entry| Ok(entry?.path()));
    let mut modules = modules.collect::<Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        match finit_module(fs_err::File::open(&module)?, c"", ModuleInitFlags::empty()) {
            // A driver for hardware that this machine lacks says ENODEV.
            Ok(()) | Err(Errno::EEXIST | Errno::ENODEV) => {}
            Err(error) => step.note(&format!("cannot load {}: {error}", module.display())),
        }
    }
    // Nothing else would free the memory that the initrd takes.
    Ok(fs_err::remove_dir_all(INITRD_MODULES)?)
}

/// The id of the ESP that was started, or `None` where the firmware does not tell, which [`choose`] allows for.
fn booted_esp() -> Option<Uuid> {
    mount("efivarfs", "efivarfs", efi::FOLDER, MsFlags::MS_NOSUID, "").ok()?;
    let mut text = Variable::of_loader("LoaderDevicePartUUID").read().ok()??;
    // It is ASCII as UTF-16.
    text.retain(|&byte| byte != 0);
    Uuid::try_parse_ascii(&text).ok()
}

fn find_disk(step: &Step) -> Result<Disk> {
    let booted = booted_esp();
    let settling = if booted.is_some() { SETTLING } else { SETTLING_IN_DOUBT };
    let (mut count, mut changed) = (0, Instant::now());
    step.wait(|| {
        let mut disks = Disk::all()?;
        if disks.len() != count {
            (count, changed) = (disks.len(), Instant::now());
        }
        // Firmware tells nothing of an ESP that it found through El Torito.
        let was_booted = |disk: &Disk| booted.is_none_or(|id| disk.table.has_partition(id));
        if let Some(at) = disks.iter().position(|disk| disk.is_iso && was_booted(disk)) {
            return Ok(Poll::Ready(disks.swap_remove(at)));
        }
        let tables: Vec<_> = disks.iter().map(|disk| &disk.table).collect();
        let names = |among: &[usize]| {
            among.iter().map(|&at| &*disks[at].device).collect::<Vec<_>>().join(", ")
        };
        Ok(match choose(&tables, booted) {
            Choice::Use(at) if changed.elapsed() > settling => Poll::Ready(disks.swap_remove(at)),
            Choice::Use(_) => Poll::Pending("disks to stop appearing".into()),
            Choice::NotFound => Poll::Pending(
                "the boot disk; its driver may be missing from `initrd_modules` in the recipe, \
                 or a netboot's `root` may not have fitted in memory"
                    .into(),
            ),
            Choice::Twins(twins) => bail!(
                "nothing tells which of {} is this machine's disk, so none was changed. Detach all \
                 but one, then boot again",
                names(&twins)
            ),
            Choice::FreshBesideUsed { fresh, used } => bail!(
                "the firmware started a fresh image on {}, but a node's state is on {}, so nothing \
                 was changed. Boot from the used disk to go on as that node, or detach it to start \
                 a new one",
                names(&[fresh]),
                names(&used)
            ),
        })
    })
}

fn switch_root() -> Result<()> {
    for (_, path, _) in API_FILE_SYSTEMS {
        remount(path, &format!("{NEW_ROOT}{path}"), MsFlags::MS_MOVE)?;
    }
    fs_err::remove_file("/init")?;
    std::env::set_current_dir(NEW_ROOT)?;
    remount(".", "/", MsFlags::MS_MOVE)?;
    std::os::unix::fs::chroot(".")?;
    Ok(std::env::set_current_dir("/")?)
}
