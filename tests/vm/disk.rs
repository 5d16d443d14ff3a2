//! How a machine treats its disks.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use kimg_tests::assert_has;

use crate::Bench;

const GIB: u64 = 1 << 30;
const SLOT: u32 = 2;
const STATE: u32 = 4;

/// With two, QEMU before 8.1 now and then runs code that the kernel has since patched.
const ONE_CPU: &str = "-smp 1";

/// The base image, with a service that counts boots, reads the whole root and reports.
const RECIPE: &str = r#"
name = "probe"
extends = ["kimg:base"]
services.enable = ["probe.service"]

[[file]]
path = "/usr/lib/systemd/system/probe.service"
text = """
[Unit]
After=kimg-firstboot.service
[Service]
ExecStart=/bin/sh /usr/lib/probe
[Install]
WantedBy=multi-user.target
"""

[[file]]
path = "/usr/lib/probe"
text = """
echo >>/var/boots; echo >>/etc/boots; sync
root=$(cat /dev/dm-0 >/dev/null && echo whole || echo unreadable)
state=$(df -BG --output=size /var | tail -1 | tr -d ' ')
failed=$(systemctl list-units --failed --plain --no-legend)
echo "probe: boots $(wc -l </var/boots) $(wc -l </etc/boots), root $root, state $state, failed [$failed]" >/dev/console
"""
"#;

impl Bench {
    fn used(&self, disk: &str) {
        self.fresh(disk);
        assert_has(&self.boot(&[disk]), "probe: boots 1 1, root whole, state 2G");
    }

    /// Boots from the first disk until the probe reports or a step fails, then cuts the power.
    fn boot(&self, disks: &[&str]) -> String {
        self.boot_until(disks, "probe: ")
    }

    /// Boots, and checks that not a byte of the disks in `spared` changed.
    fn boot_sparing(&self, disks: &[&str], spared: &[&str]) -> String {
        let for_each =
            |script| self.shell(&format!("for d in {}; do {script}; done", spared.join(" ")));
        for_each("cp --sparse=always $d $d.before");
        let console = self.boot(disks);
        for_each("cmp $d $d.before");
        console
    }

    fn partition(&self, disk: &str, number: u32) -> Range<u64> {
        let sectors =
            self.shell(&format!("partx --noheadings --output START,END --nr {number} {disk}"));
        let sectors: Vec<u64> =
            sectors.split_whitespace().map(|word| word.parse().unwrap()).collect();
        sectors[0] * 512..(sectors[1] + 1) * 512
    }

    fn flip(&self, disk: &str, offset: u64) {
        let file = File::options().read(true).write(true).open(self.path(disk)).unwrap();
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset).unwrap();
        file.write_all_at(&[!byte[0]], offset).unwrap();
    }

    fn assert_table_is_sound(&self, disk: &str) {
        assert_has(&self.shell(&format!("sgdisk --verify {disk}")), "No problems found");
    }
}

#[test]
#[ignore = "boots a virtual machine"]
fn state_lasts_and_grows_with_the_disk() {
    let bench = Bench::new(RECIPE, ONE_CPU);
    bench.used("a");
    bench.assert_table_is_sound("a");
    let ids =
        |disk| bench.shell(&format!("partx -go UUID {disk}; blkid -po value -s PTUUID {disk}"));
    let own = ids("a");
    assert!(own.lines().count() == 5 && ids("probe.raw").lines().all(|id| !own.contains(id)));

    bench.shell("truncate -s 10G a");
    assert_has(&bench.boot(&["a"]), "probe: boots 2 2, root whole, state 6G, failed []");
    bench.assert_table_is_sound("a");
    assert_eq!(ids("a"), own);
}

#[test]
#[ignore = "boots a virtual machine"]
fn one_flipped_byte_in_the_root_is_detected() {
    let bench = Bench::new(RECIPE, ONE_CPU);
    let root = bench.partition("probe.raw", SLOT);
    for block in [0, (root.end - root.start) / 4096 / 2] {
        bench.fresh("a");
        bench.flip("a", root.start + block * 4096 + 7);
        let console = bench.boot(&["a"]);
        assert_has(&console, &format!("data block {block} is corrupted"));
        assert!(!console.contains("root whole"));
    }
}

#[test]
#[ignore = "boots a virtual machine"]
fn damaged_state_is_never_formatted() {
    let bench = Bench::new(RECIPE, ONE_CPU);
    bench.used("a");
    let state = bench.partition("a", STATE).start;

    let magic = state + 1024 + 0x38;
    bench.flip("a", magic);
    assert_has(&bench.boot_sparing(&["a"], &["a"]), "state: failed: /dev/vda4 is damaged");
    bench.flip("a", magic);

    bench.shell(&format!("cp --sparse=always a b; sgdisk --delete {STATE} b"));
    assert_has(
        &bench.boot_sparing(&["b"], &["b"]),
        "not a fresh image, yet has no state partition",
    );

    let file_system = format!("'b?offset={state}'");
    bench.shell(&format!(
        "cp --sparse=always a b; printf 'feature -needs_recovery\\nclri <2>\\nssv state 2\\n' | \
         debugfs -w -f - {file_system}; debugfs -w -R 'zap_block -f <8> 0' {file_system}"
    ));
    let console = bench.boot(&["b"]);
    assert_has(&console, "kimg: state: log: ");
    assert_has(&console, "state: failed: /dev/vda4 is damaged. It was not formatted");

    // Even a table that wrongly calls the partition new does not get it formatted.
    bench.shell(&format!("sgdisk --attributes {STATE}:set:48 a"));
    assert_has(&bench.boot(&["a"]), "probe: boots 2 2");
}

#[test]
#[ignore = "boots a virtual machine"]
fn a_second_disk_from_the_same_image_is_never_mistaken_for_the_first() {
    let bench = Bench::new(RECIPE, ONE_CPU);
    bench.fresh("fresh");
    bench.fresh("twin");
    let both = ["fresh", "twin"];
    assert_has(&bench.boot_sparing(&both, &both), "nothing tells which of /dev/vda, /dev/vdb");

    bench.used("used");
    let both = ["fresh", "used"];
    assert_has(&bench.boot_sparing(&both, &both), "a node's state is on /dev/vdb");
    assert_has(&bench.boot_sparing(&["used", "fresh"], &["fresh"]), "probe: boots 2 2");

    bench.shell("cp --sparse=always used clone");
    let both = ["used", "clone"];
    assert_has(&bench.boot_sparing(&both, &both), "nothing tells which of /dev/vda, /dev/vdb");
}

#[test]
#[ignore = "boots a virtual machine"]
fn a_power_cut_before_formatting_is_harmless() {
    let bench = Bench::new(RECIPE, ONE_CPU);
    bench.fresh("a");
    bench.boot_until(&["a"], "kimg: disk: done");
    let attributes = || bench.shell(&format!("partx -go FLAGS --nr {STATE} a"));
    assert_eq!(attributes(), "0x1000000000000");
    assert_has(&bench.boot(&["a"]), "probe: boots 1 1, root whole");
    assert_eq!(attributes(), "0x0");
}

#[test]
#[ignore = "boots a virtual machine"]
fn a_disk_that_is_too_small_is_left_as_it_is() {
    let bench = Bench::new(RECIPE, ONE_CPU);
    bench.fresh("a");
    bench.shell(&format!("truncate -s {GIB} a"));
    assert_has(&bench.boot_sparing(&["a"], &["a"]), "it has 1024 MiB, and two root slots");
}
