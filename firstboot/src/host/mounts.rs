//! cloud-config's `mounts`.

use std::path::Path;

use anyhow::{Context, Result, bail};
use kimg_firstboot::config::cloud::{Mount, NodePath};

use crate::step::{Poll, Step};
use crate::system::{self, PUBLIC};

/// The option that marks a line of fstab as the agent's.
const OURS: &str = "x-kimg";

/// Without its mount, one of these would look like a blank node's.
const CLUSTER_DATA: [&str; 3] = ["/var/lib/etcd", "/var/lib/containerd", "/var/lib/kubelet"];

pub fn mount_all(step: &Step, mounts: &[Mount]) -> Result<()> {
    let old = system::read_if_present("/etc/fstab")?.unwrap_or_default();
    let old = String::from_utf8_lossy(&old);
    if !mounts.is_empty() || old.contains(OURS) {
        system::write_durably("/etc/fstab", fstab_with(&old, mounts), PUBLIC)?;
    }
    for mount in mounts {
        let has = |wanted| mount.options.split(',').any(|option| option == wanted);
        let target = mount.target.as_str();
        let is_required =
            !has("nofail") || CLUSTER_DATA.iter().any(|data| mount.target.is_within(data));
        if has("noauto") && !is_required || is_mounted(&mount.target) {
            continue;
        }
        step.wait(|| {
            let Err(error) = attach(&mount.target, &["--target"]) else {
                return Ok(Poll::Ready(()));
            };
            if is_required {
                return Ok(Poll::Pending(format!("{target} to mount ({error:#})")));
            }
            step.note(&format!("{target} is not mounted: {error:#}"));
            Ok(Poll::Ready(()))
        })?;
    }
    Ok(())
}

pub fn is_mounted(target: &NodePath) -> bool {
    system::run("mountpoint", &["--quiet", target.as_str()]).is_ok()
}

pub fn make_mount_point(target: &NodePath) -> Result<()> {
    if Path::new(target.as_str()).exists() {
        return Ok(());
    }
    let hint = "mount below /mnt, /srv or /var, or add the folder to the recipe as a `[[file]]`";
    fs_err::create_dir_all(target.as_str()).context(hint)
}

/// Runs `mount ARGUMENTS TARGET`, then gives the folder the mode that the image wants for it.
pub fn attach(target: &NodePath, arguments: &[&str]) -> Result<()> {
    make_mount_point(target)?;
    let mounted = system::run("mount", &[arguments, &[target.as_str()]].concat());
    // The status proves nothing: systemd may have been quicker, and `nofail` hides a missing disk.
    if !is_mounted(target) {
        mounted?;
        bail!("its device is not there");
    }
    system::run("systemd-tmpfiles", &["--create", "--prefix", target.as_str()]).map(drop)
}

/// Each line is `nofail` to systemd, which would otherwise stop the boot before the agent can say why.
fn fstab_with(old: &str, mounts: &[Mount]) -> String {
    let theirs = old.lines().filter(|line| !line.contains(OURS)).map(String::from);
    let ours = mounts.iter().map(|Mount { source, target, kind, options, pass }| {
        let options = format!("{options},nofail,{OURS}");
        [source, target.as_str(), kind, &options, "0", pass].map(escape).join(" ")
    });
    theirs.chain(ours).map(|line| line + "\n").collect()
}

fn escape(field: &str) -> String {
    let escape = |c: char| match c {
        '\0'..=' ' | '\\' | '#' => format!("\\{:03o}", c as u8),
        _ => c.into(),
    };
    field.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use kimg_firstboot::config::user_data::UserData;

    use super::*;

    #[test]
    fn a_mount_is_one_line_of_six_fields_and_other_lines_stay() {
        let text = "#cloud-config\nmounts: [[sdb, \"/mnt/a b\\n#\\\\\"], [sdc, /mnt/c], [sdc]]";
        let mounts = UserData::parse(text.as_bytes()).unwrap().cloud_config.mounts;
        let theirs = "/dev/sdd /srv ext4 ro 0 0\n";
        let ours = r"/dev/sdb /mnt/a\040b\012\043\134 auto defaults,nofail,nofail,x-kimg 0 2";
        let fstab = fstab_with(theirs, &mounts);
        assert_eq!(fstab, format!("{theirs}{ours}\n"));
        assert_eq!(fstab_with(&fstab, &[]), theirs);
    }
}
