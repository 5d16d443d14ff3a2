//! What needs a kernel and firmware of its own.

use std::fs;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use kimg::run::console;
use kimg::run::qemu::{self, Accelerator};
use kimg_tests::node::turn;
use kimg_tests::{assert_has, kimg, shell, succeed, workspace};

const USER_DATA: &str = r#"#cloud-config
volumes:
  - { mount: /srv/serial, serial: wanted }
  - { mount: /srv/wwn, wwn: "0x5000c500a1b2c3d4" }
  - { mount: /srv/size, size: 64MiB }
runcmd:
  - |
    {
      echo "name: $(cat /etc/hostname)"
      lsblk -nro MOUNTPOINT,SIZE,FSTYPE
      ip -brief address; ip route; ip -6 route
      echo "bond: $(cd /sys/class/net/bond0/bonding; echo $(cat mode) $(wc -w <slaves))"
      journalctl -qp warning -u systemd-networkd -u systemd-udevd | grep /etc/systemd
    } >/dev/ttyS0
"#;

#[test]
#[ignore = "boots a virtual machine"]
fn a_config_drive_sets_up_a_bond_a_vlan_and_volumes() {
    let (_turn, folder) = (turn(), tempfile::tempdir().unwrap());
    let on_host = |script: &str| shell(folder.path(), script);
    succeed(kimg().current_dir(&folder).args(["build", "kimg:base", "-o", "."]));
    let drive = folder.path().join("drive/openstack/latest");
    fs::create_dir_all(&drive).unwrap();
    fs::write(drive.join("user_data"), USER_DATA).unwrap();
    fs::write(drive.join("meta_data.json"), r#"{"uuid": "u", "hostname": "db.novalocal"}"#)
        .unwrap();
    let network = fs::read_to_string(workspace().join("tests/cloud_init/openstack.json")).unwrap();
    let renaming = network.replace(r#""vif_id": "a""#, r#""name": "front""#);
    fs::write(drive.join("network_data.json"), renaming).unwrap();
    on_host(
        "mkdir seed; xorriso -as mkisofs -quiet -R -V config-2 -o drive.iso drive
         cp --sparse=always base.raw disk; chmod u+w disk; truncate -s 6G disk
         truncate -s 32M serial; truncate -s 48M wwn; truncate -s 64M used size
         mkfs.ext4 -q used; cp used before",
    );

    let disks = ["disk", "drive.iso", "used", "size"];
    let mut qemu = qemu::machine(folder.path(), &disks, Accelerator::Tcg).unwrap();
    let devices = "-smbios type=1,serial=ds=configdrive -device virtio-scsi-pci \
        -drive if=none,id=a,format=raw,file=serial -device virtio-blk-pci,drive=a,serial=wanted \
        -drive if=none,id=b,format=raw,file=wwn -device scsi-hd,drive=b,wwn=0x5000c500a1b2c3d4";
    qemu.args(devices.split(' '));
    for id in ["a", "b", "c"] {
        qemu.args(["-netdev", &format!("user,id=net{id},restrict=on"), "-device"]);
        qemu.arg(format!("virtio-net-pci,netdev=net{id},romfile=,mac=52:54:00:00:00:0{id}"));
    }
    let mut qemu = qemu.stdout(Stdio::piped()).spawn().unwrap();
    let (sender, lines) = mpsc::channel();
    let mut serial = console::lines(qemu.stdout.take().unwrap());
    std::thread::spawn(move || serial.try_for_each(|line| sender.send(line)));
    let lines = std::iter::from_fn(|| lines.recv_timeout(Duration::from_secs(300)).ok());
    let goes_on = |line: &String| !line.contains("kimg: ready");
    let console = lines.take(200).take_while(goes_on).collect::<Vec<_>>().join("\n");
    qemu.kill().and_then(|()| qemu.wait()).unwrap();

    let words = console.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in [
        "name: db",
        "/srv/serial 32M ext4",
        "/srv/wwn 48M ext4",
        "/srv/size 64M ext4",
        "front UP 192.0.2.5/24 2001:db8::5/64",
        "default via 192.0.2.1 dev front",
        "default via 2001:db8::1 dev front",
        "bond0.20@bond0 UP 203.0.113.5/28",
        "bond: active-backup 1 2",
    ] {
        assert_has(&words, expected);
    }
    // Neither DHCP nor a complaint about the agent's files.
    assert!(!console.contains("10.0.2.") && !console.contains("/etc/systemd"), "{console}");
    on_host("cmp used before");
}
