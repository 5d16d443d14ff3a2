//! kimg's idea of installing what people add to nodes, against mmdebstrap's real install.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use kimg_tests::project::Project;
use kimg_tests::{MIRROR_FUNCTION, shell, workspace};

const PACKAGES: &str = "nfs-common open-iscsi multipath-tools lvm2 mdadm cryptsetup chrony sudo \
    qemu-guest-agent prometheus-node-exporter systemd systemd-sysv systemd-resolved udev dbus-broker \
    openssh-server ca-certificates iptables etcd-server mawk netbase kmod iproute2 e2fsprogs";

/// Lists each path with its type, mode, owner by name, and target or contents. Comments, spacing
/// and the order of lines do not count in `/etc`, and neither do numeric ids.
const DESCRIBE: &str = r#"
    cd /; export LC_ALL=C
    find . -xdev -mindepth 1 -printf '/%P\t%y %m %u:%g %l\n' | sed 's| /lib/| /usr/lib/|'
    find usr -type f -exec sha256sum {} + | sed -E 's|^\\?(\w+)  (.*)|/\2\t\1|'
    find etc var/lib/dpkg/alternatives -type f | while read -r file; do
        case $file in
        etc/passwd) while IFS=: read -r name _ _ gid rest; do
            echo "$name:$(getent group "$gid" | cut -d: -f1):$rest"; done < "$file" ;;
        etc/group | etc/gshadow) cut -d: -f1,4 "$file" ;;
        etc/shadow) cut -d: -f1 "$file" ;;
        *) cat "$file" ;;
        esac | tr -s ' \t' ' ' | sed -E 's/^ | $//g; /^(#|$)/d' | sort | sha256sum | sed "s|^|/$file\t|"
    done
"#;

fn describe(root: &Path) -> BTreeMap<String, String> {
    std::fs::write(root.join("tmp/describe"), DESCRIBE).unwrap();
    let mut paths = BTreeMap::<_, String>::new();
    for line in shell(root, "chroot . bash /tmp/describe").lines() {
        let (path, facts) = line.split_once('\t').unwrap();
        paths.entry(path.to_owned()).or_default().push_str(facts);
    }
    paths
}

/// The patterns in the manual's table of differences, where `*` stands for anything.
fn explained() -> Vec<String> {
    let manual = std::fs::read_to_string(workspace().join("docs/debian.md")).unwrap();
    let (_, table) = manual.split_once("## Differences from dpkg").unwrap();
    let cells = table.lines().filter_map(|line| line.strip_prefix("| `")?.split(" | ").next());
    cells.flat_map(|cell| cell.split(", ")).map(|it| it.trim_matches('`').to_owned()).collect()
}

fn matches(pattern: &str, path: &str) -> bool {
    match pattern.split_once('*') {
        None => pattern == path,
        Some((start, rest)) => path.strip_prefix(start).is_some_and(|tail| {
            (0..=tail.len()).any(|at| tail.get(at..).is_some_and(|tail| matches(rest, tail)))
        }),
    }
}

#[test]
#[ignore = "slow: installs Debian with dpkg"]
fn every_difference_from_a_real_install_is_explained() {
    let packages: Vec<_> = PACKAGES.split_whitespace().collect();
    let project =
        Project::with_shared_store(&format!("[debian]\nessential = true\npackages = {packages:?}"));
    project.build();
    let install = r#"
        mkdir ours; tar --numeric-owner -C ours -xf out/t.rootfs.tar
        locked=$(awk -F'"' '/^name/ { name = $2 } /^version = "/ { print name "=" $2 }' recipe.lock | paste -sd,)
        # mmdebstrap cannot cope with a space in its path.
        real=$(mktemp -d); chmod 755 $real; trap 'mv $real real' EXIT
        unshare --mount mmdebstrap --quiet --variant=essential --include="$locked" \
            --aptopt='Acquire::Check-Valid-Until "false"' trixie $real \
            "deb $(mirror Debian) trixie main" "deb $(mirror Debian) trixie-updates main" \
            "deb $(mirror Debian-Security) trixie-security main""#;
    project.shell(&[MIRROR_FUNCTION, install].concat());
    let (ours, real) = (describe(&project.path("ours")), describe(&project.path("real")));
    assert!(
        ours.len() > 5000
            && ours.contains_key("/etc/systemd/system/multi-user.target.wants/chrony.service")
    );

    let patterns = explained();
    let paths: BTreeSet<_> = ours.keys().chain(real.keys()).collect();
    let differing = paths.into_iter().filter(|path| ours.get(*path) != real.get(*path));
    let unexplained: String = differing
        .filter(|path| !patterns.iter().any(|pattern| matches(pattern, path)))
        .map(|path| format!("{path}: {:?} for {:?}\n", ours.get(path), real.get(path)))
        .collect();
    assert_eq!(unexplained, "");
}
