//! Outside tools judge the formats that are made from the raw disk.

use kimg_tests::assert_has;
use kimg_tests::project::Project;

#[test]
fn each_holds_the_raw_disk() {
    let project = Project::with_shared_store("extends = ['kimg:base']");
    project.run("build --format raw,qcow2,iso,gce,pxe");
    let alone = |format| {
        project.run(&format!("build --format {format} -o {format} -j 1"));
        project.sums(format).lines().for_each(|line| assert_has(&project.sums("out"), line));
    };
    ["qcow2", "pxe"].into_iter().for_each(alone);

    let qcow2 = project.shell("qemu-img check out/t.qcow2; qemu-img compare out/t.qcow2 out/t.raw");
    for verdict in ["No errors were found", "Images are identical"] {
        assert_has(&qcow2, verdict);
    }
    assert!(qcow2.contains("% compressed clusters") && !qcow2.contains(" 0.00% compressed"));

    let iso = project.shell(
        "xorriso -abort_on WARNING -osirrox on -indev out/t.iso -report_el_torito plain -extract / files 2>&1
        fsck.vfat -n files/ESP.IMG; sgdisk --verify out/t.iso; cmp --ignore-initial 1M out/t.iso out/t.raw
        blkid --probe out/t.iso",
    );
    for verdict in ["UEFI  y", "img path :   1  /ESP.IMG", "No problems found", "iso9660"] {
        assert_has(&iso, verdict);
    }

    let gce = project.shell(
        "tar -xvzf out/t.gce.tar.gz; stat -c %s disk.raw; sgdisk --verify disk.raw
        cmp --ignore-initial 1M --bytes $(($(stat -c %s out/t.raw) - (2 << 20))) disk.raw out/t.raw",
    );
    assert!(gce.starts_with(&format!("disk.raw\n{}\n", 6u64 << 30)), "{gce}");
    assert_has(&gce, "No problems found");

    project.shell(
        "(($(stat -c %s out/pxe/initrd) % 4 == 0)); cpio --quiet --extract <out/pxe/root
        tail --bytes $(stat -c %s files/ROOT.IMG) kimg-image | cmp - files/ROOT.IMG",
    );
    project.run("verify");
}
