//! Random trees, written as EROFS and read back by fsck.erofs and the kernel. GNU tar unpacks the
//! same tree for comparison.

use std::collections::BTreeMap;

use kimg_tests::project::Project;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tar::EntryType;

use crate::judges::{UNTAR, assert_same_lines, describe, extract_partition, fsck_erofs};
use crate::{Mount, noise};

const BLOCK: usize = 4096;
const CHUNK: usize = 256 << 10;

/// The least that a disk needs, of which only the UKI's stub must be real.
const RECIPE: &str = "debian.packages = ['systemd-boot-efi']
    file = [
        { path = '/boot/vmlinuz-1', text = 'kernel' },
        { path = '/usr/lib/modules/1', folder = true },
        { path = '/usr/lib/os-release', text = 'ID=test' },
        { path = '/usr/bin/kimg-firstboot', text = 'agent' },
    ]
    archive = [{ source = 'tree.tar', keep_owners = true }]";

#[derive(Clone, Debug)]
enum Kind {
    /// Stretches of text or of noise, with their lengths.
    File(Vec<(bool, usize)>),
    Folder(BTreeMap<String, Entry>),
    Symlink(usize),
    /// To the last file before it.
    HardLink,
    Device(bool, u32, u32),
    Fifo,
}

#[derive(Clone, Debug)]
struct Entry {
    kind: Kind,
    mode: u32,
    ids: (u32, u32),
    xattr_lens: Vec<usize>,
}

fn near(boundary: usize) -> impl Strategy<Value = usize> {
    boundary - 100..boundary + 3
}

fn entry(kind: impl Strategy<Value = Kind>) -> impl Strategy<Value = Entry> {
    let xattr_lens = prop_oneof![3 => Just(Vec::new()), 1 => vec(1..900usize, 1..4)];
    (kind, 0..0o7777u32, (0..100_000u32, 0..100_000u32), xattr_lens)
        .prop_map(|(kind, mode, ids, xattr_lens)| Entry { kind, mode, ids, xattr_lens })
}

fn tree() -> impl Strategy<Value = BTreeMap<String, Entry>> {
    let len = prop_oneof![
        0..3usize,
        near(BLOCK),
        near(2 * BLOCK),
        0..40_000usize,
        near(CHUNK),
        Just(CHUNK)
    ];
    let leaf = entry(prop_oneof![
        6 => vec((any::<bool>(), len), 0..4).prop_map(Kind::File),
        1 => prop_oneof![1..200usize, 4000..4096usize].prop_map(Kind::Symlink),
        1 => Just(Kind::HardLink),
        1 => (any::<bool>(), 0..4096u32, 0..1u32 << 20).prop_map(|(a, b, c)| Kind::Device(a, b, c)),
        1 => Just(Kind::Fifo),
    ]);
    // Some letters sort before `.`, and long names fill a folder's blocks.
    let name = || {
        let letter = proptest::sample::select(&['!', '+', '-', '0', 'A', 'a', 'z', 'é'][..]);
        prop_oneof![vec(letter.clone(), 1..4), vec(letter, 100..127)].prop_map(String::from_iter)
    };
    let node = leaf.prop_recursive(2, 120, 30, move |inner| {
        entry(btree_map(name(), inner, 0..60).prop_map(Kind::Folder))
    });
    btree_map(name(), node, 0..12)
}

fn append(
    tar: &mut tar::Builder<Vec<u8>>,
    path: &str,
    entry: &Entry,
    last_file: &mut Option<String>,
) {
    let mut header = tar::Header::new_gnu();
    header.set_mode(entry.mode);
    header.set_uid(entry.ids.0.into());
    header.set_gid(entry.ids.1.into());
    header.set_mtime(315_532_800);
    let (kind, link, data) = match (&entry.kind, &last_file) {
        (Kind::File(stretches), _) => {
            let stretch = |&(is_text, len): &(bool, usize)| match is_text {
                true => path.bytes().cycle().take(len).collect(),
                false => noise(len as u64, len),
            };
            (EntryType::Regular, None, stretches.iter().flat_map(stretch).collect())
        }
        (Kind::Folder(_), _) => (EntryType::Directory, None, Vec::new()),
        (Kind::Symlink(len), _) => (EntryType::Symlink, Some("x".repeat(*len)), Vec::new()),
        (Kind::HardLink, Some(file)) => (EntryType::Link, Some(file.clone()), Vec::new()),
        (&Kind::Device(is_block, major, minor), _) => {
            header.set_device_major(major).unwrap();
            header.set_device_minor(minor).unwrap();
            (if is_block { EntryType::Block } else { EntryType::Char }, None, Vec::new())
        }
        (Kind::Fifo | Kind::HardLink, _) => (EntryType::Fifo, None, Vec::new()),
    };
    header.set_entry_type(kind);
    header.set_size(data.len() as u64);
    if kind.is_file() || kind.is_dir() {
        let names = ["SCHILY.xattr.user.a", "SCHILY.xattr.trusted.bb", "SCHILY.xattr.user.ccc"];
        let values: Vec<_> = entry.xattr_lens.iter().map(|len| vec![b'v'; *len]).collect();
        tar.append_pax_extensions(names.into_iter().zip(values.iter().map(Vec::as_slice))).unwrap();
    }
    match link {
        Some(link) => tar.append_link(&mut header, path, link).unwrap(),
        None => tar.append_data(&mut header, path, &data[..]).unwrap(),
    }
    match &entry.kind {
        Kind::File(_) => *last_file = Some(path.to_owned()),
        Kind::Folder(held) => {
            held.iter().for_each(|(name, it)| append(tar, &format!("{path}/{name}"), it, last_file))
        }
        _ => {}
    }
}

#[test]
fn random_trees_read_back_as_they_were() {
    let project = Project::with_shared_store(RECIPE);
    let config = Config {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        max_shrink_iters: 40,
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&tree(), |tree| {
        let mut tar = tar::Builder::new(Vec::new());
        let top =
            Entry { kind: Kind::Folder(tree), mode: 0o755, ids: (0, 0), xattr_lens: Vec::new() };
        append(&mut tar, "tree", &top, &mut None);
        project.write("tree.tar", tar.into_inner().unwrap());
        project.run("build --format raw,rootfs");
        project.shell(&format!(
            "rm -rf given written; mkdir given written
            {UNTAR} -C given -f tree.tar; {UNTAR} -C written -f out/t.rootfs.tar"
        ));
        let given = describe(&project.path("given/tree"));
        assert_same_lines(&describe(&project.path("written/tree")), &given);

        extract_partition(&project, 2, "slot");
        fsck_erofs(&project.path("slot"));
        let mount = Mount::new(
            &["-t", "erofs", "-o", "ro,loop"],
            &project.path("slot"),
            project.path("mounted"),
        );
        assert_same_lines(&describe(&mount.0.join("tree")), &given);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure:.2000}"));
}
