//! Outside tools judge each format of `kimg:lab`.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use kimg_tests::project::Project;
use kimg_tests::{assert_has, shell, succeed, target_folder};
use serde_json::Value;

use crate::Mount;

/// Cuts partition `number` out of the disk, where sgdisk says that it is.
pub fn extract_partition(project: &Project, number: u32, name: &str) {
    project.shell(&format!(
        "read -r first last < <(sgdisk --print out/t.raw | awk '$1 == {number} {{ print $2, $3 }}')
        dd if=out/t.raw of={name} bs=1M iflag=skip_bytes,count_bytes conv=sparse status=none \
            skip=$((first * 512)) count=$(((last - first + 1) * 512))"
    ));
}

/// Debian 13's fsck.erofs, since older ones cannot read zstd.
pub fn fsck_erofs(image: &Path) {
    static TOOLS: LazyLock<std::path::PathBuf> = LazyLock::new(|| {
        let project = Project::with_shared_store("debian.packages = ['erofs-utils']");
        project.build();
        let folder = target_folder().join("tmp/erofs-utils");
        project.shell(&format!("mkdir -p {folder:?}; tar -C {folder:?} -xf out/t.rootfs.tar"));
        folder
    });
    let libraries = TOOLS.join("usr/lib/x86_64-linux-gnu");
    let mut fsck = Command::new(libraries.join("ld-linux-x86-64.so.2"));
    fsck.arg("--library-path").arg(libraries).arg(TOOLS.join("usr/bin/fsck.erofs"));
    succeed(fsck.arg("--extract").arg(image));
}

/// All that the kernel tells of each file under `root`.
pub fn describe(root: &Path) -> String {
    shell(
        root,
        r"export LC_ALL=C
        find . -printf '%p %y %m %U:%G %n %Ts %l\n' | sort
        find . -type b,c -exec stat --printf '%n %t:%T\n' {} + | sort
        find . -type f -exec sha256sum {} + | sort
        find . ! -type d -links +1 -printf '%i %p\n' | sort -k2 |
            awk '{ inode = $1; $1 = 0; if (!(inode in first)) first[inode] = $0; print $0, first[inode] }'
        find . -print0 | sort -z | xargs -0 getfattr --no-dereference --dump --match - --encoding hex",
    )
}

#[track_caller]
pub fn assert_same_lines(found: &str, wanted: &str) {
    let [found, wanted] = [found, wanted].map(|text| text.lines().collect::<Vec<_>>());
    let first = found.iter().zip(&wanted).find(|(found, wanted)| found != wanted);
    assert_eq!((first, found.len()), (None, wanted.len()));
}

pub const UNTAR: &str =
    "tar --extract --numeric-owner --xattrs --xattrs-include='*' --delay-directory-restore";

#[test]
fn outside_tools_accept_the_lab_image() {
    let project = Project::with_shared_store(
        "extends = ['kimg:lab']\narchive = [{ source = 'extra.tar', into = '/opt', keep_owners = true }]",
    );
    project.shell(
        "seq 9999 > ping; chown 5:6 ping; setcap cap_net_raw+ep ping; ln ping ping6
        tar --xattrs --xattrs-include='*' -cf extra.tar ping ping6",
    );
    project.run("build --format raw,oci,rootfs");
    project.sums("out");

    let table = project.shell("sgdisk --verify out/t.raw");
    assert!(table.starts_with("No problems found"), "{table}");
    judge_boot_files(&project);
    judge_root(&project);
    judge_oci(&project);
    judge_sbom(&project);
}

fn judge_boot_files(project: &Project) {
    extract_partition(project, 1, "esp");
    project.shell(
        "fsck.vfat -n esp; mcopy -i esp '::EFI/kimg/*.efi' uki; mcopy -i esp ::EFI/BOOT/BOOTX64.EFI loader
        for it in cmdline linux initrd; do objcopy -O binary --only-section=.$it uki $it; done
        tar -xOf out/t.rootfs.tar --wildcards 'boot/vmlinuz-*' | cmp - linux",
    );
    assert_has(&project.shell("zstd -dc initrd | cpio --list"), "-dm_verity.ko");
}

fn judge_root(project: &Project) {
    extract_partition(project, 2, "slot");
    let verify = "IFS='=: ' read -r _ hash _ blocks _ <<< \"$(cat cmdline)\"
        veritysetup verify slot slot $hash --hash-offset $((blocks * 4096))";
    project.shell(verify);
    fsck_erofs(&project.path("slot"));

    let mount = Mount::new(
        &["-t", "erofs", "-o", "ro,loop"],
        &project.path("slot"),
        project.path("mounted"),
    );
    project.shell(&format!(
        "mkdir untarred; {UNTAR} -C untarred -f out/t.rootfs.tar --exclude 'boot/vmlinuz-*'"
    ));
    let mounted = describe(&mount.0);
    assert_same_lines(&mounted, &describe(&project.path("untarred")));
    assert_has(&mounted, "./opt/ping6 f 644 5:6 2 ");
    assert_eq!(project.shell("getcap mounted/opt/ping6"), "mounted/opt/ping6 cap_net_raw=ep");
    for line in project.read("out/t.files.jsonl").lines().filter(|line| !line.contains("vmlinuz")) {
        let line: Value = serde_json::from_str(line).unwrap();
        if let (Some(path), Some(sha256)) = (line["path"].as_str(), line["sha256"].as_str()) {
            assert!(
                path.contains('\\') || mounted.contains(&format!("{sha256}  .{path}\n")),
                "{path}"
            );
        }
    }
    drop(mount);

    judge_indexes(project);
    project.shell(&format!(
        "printf x | dd of=slot bs=1 seek=100000000 conv=notrunc; ! {{ {verify}; }}"
    ));
}

/// The image's own depmod and ldconfig make the indexes again, and nothing may come of it.
fn judge_indexes(project: &Project) {
    let ask = r#"chroot untarred sh -ec '
        release=$(ls /lib/modules); cd /lib/modules/$release
        for it in modules.alias modules.softdep modules.devname; do grep -v "^#" $it | sort; done
        for it in erofs nf_nat ip_vs_rr fs-xfs virtio:d00000001v00001AF4 ext4 char-major-10-237; do
            modprobe -S $release --show-depends $it | sort
        done
        while read -r module needs; do echo $module $(printf "%s\n" $needs | sort); done < modules.dep
        ldconfig -p | grep "=>"'"#;
    let ours = project.shell(ask);
    project.shell("chroot untarred sh -ec 'depmod $(ls /lib/modules); ldconfig'");
    assert_same_lines(&ours, &project.shell(ask));
}

/// skopeo checks and decompresses the layers, and GNU tar stacks them in the config's order.
fn judge_oci(project: &Project) {
    project.shell(&format!(
        "skopeo --insecure-policy copy --quiet --dest-decompress oci-archive:out/t.oci.tar dir:copy
        mkdir stacked
        for layer in $(skopeo inspect --config dir:copy | grep -oP 'sha256:\\K\\w+'); do
            {UNTAR} -C stacked -f copy/$layer
        done
        tar --compare -C stacked -f out/t.rootfs.tar
        (($(find stacked | wc -l) == $(wc -l < out/t.files.jsonl)))"
    ));
    assert_eq!(project.shell("getcap stacked/opt/ping6"), "stacked/opt/ping6 cap_net_raw=ep");
}

fn judge_sbom(project: &Project) {
    project.shell("pyspdxtools --infile out/t.spdx.json");
    let found = project.shell(
        "SYFT_CHECK_FOR_APP_UPDATE=false syft --quiet oci-archive:out/t.oci.tar \
            --override-default-catalogers dpkg-db-cataloger --select-catalogers -file --output purls",
    );
    let without_qualifiers = |purl: &str| purl.split('?').next().unwrap().to_owned();
    let found: BTreeSet<_> = found.lines().map(without_qualifiers).collect();
    let sbom = project.read("out/t.spdx.json");
    let listed =
        sbom.split('"').filter(|text| text.starts_with("pkg:deb/")).map(without_qualifiers);
    let is_in_root =
        |purl: &String| !purl.contains("/catatonit@") && !purl.contains("/busybox-static@");
    assert_eq!(found, listed.filter(is_in_root).collect());
    assert!(found.len() > 100);
    assert_has(&sbom, "pkg:conda/kubernetes-server@1.34.3");
}
