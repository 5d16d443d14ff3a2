//! Installing from the ISO.

use std::fs;

use kimg_tests::{assert_has, kimg, succeed};

use crate::Bench;

/// The disc stays in the drive, and first in the boot order.
const HARDWARE: &str = "-smp 1 -drive if=none,id=cd,media=cdrom,file=probe.iso \
    -device ide-cd,drive=cd,bootindex=0 -drive if=none,id=a,format=raw,file=a \
    -device virtio-blk-pci,drive=a,serial=S1,bootindex=1";

#[test]
#[ignore = "boots a virtual machine"]
fn it_installs_once_and_over_data_only_when_told_to() {
    let bench = Bench::new("name = 'probe'\nextends = ['kimg:base']", HARDWARE);
    succeed(
        kimg().current_dir(&bench.folder).args("build probe.toml -o . --format iso".split(' ')),
    );
    let boot = |install: &str| {
        let user_data = format!("#cloud-config\ninstall: {{ serial: S1{install} }}");
        fs::write(bench.path("seed/user-data"), user_data).unwrap();
        bench.boot_until(&[], "kimg: ready: done")
    };
    bench.shell("truncate -s 6G a; mkfs.ext4 -q a; cp --sparse=always a before");
    assert_has(&boot(""), "holds data, and was left alone");
    bench.shell("cmp a before");

    for outcome in ["install: note: writing", "is installed already"] {
        let console = boot(", wipe: first");
        [outcome, "kimg: ready: done"].iter().for_each(|line| assert_has(&console, line));
    }
}

#[test]
#[ignore = "boots a virtual machine"]
fn it_boots_from_a_usb_stick_and_leaves_that_unchanged() {
    let recipe = "name = 'probe'\nextends = ['kimg:base', 'kimg:metal']\nformats = ['iso']";
    let hardware = "-device qemu-xhci -drive if=none,id=stick,format=raw,file=stick \
        -device usb-storage,drive=stick,bootindex=0";
    let bench = Bench::new(recipe, hardware);
    bench.shell("cp probe.iso stick; chmod u+w stick; truncate -s 8G stick; cp stick before");
    assert_has(&bench.boot_until(&[], "kimg: state: done"), "kimg: state: done");
    bench.shell("cmp stick before");
}
