//! Roots that start from an image. umoci unpacks the same layers for comparison.

use std::collections::BTreeMap;

use kimg_tests::assert_has;
use kimg_tests::image::{Layout, Packing};
use kimg_tests::project::Project;
use kimg_tests::registry::Registry;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tar::EntryType;

use crate::judges::{UNTAR, assert_same_lines, describe};

#[derive(Clone, Debug)]
enum Kind {
    File,
    Folder(Folder),
    Symlink(&'static str),
    /// To a file of this layer, or to the one that the layer below left for the purpose.
    HardLink(Index),
    Device(EntryType),
    Nothing,
}

/// Whether a whiteout comes before what its layer puts in the same place, or after.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Whiteout {
    None,
    Before,
    After,
}

#[derive(Clone, Debug)]
struct Entry {
    kind: Kind,
    whiteout: Whiteout,
    mode: u32,
    owner: u64,
    xattr: Option<&'static str>,
}

/// With its opaque whiteout.
type Folder = (BTreeMap<&'static str, Entry>, Whiteout);

fn whiteout() -> impl Strategy<Value = Whiteout> {
    prop_oneof![5 => Just(Whiteout::None), 1 => Just(Whiteout::Before), 1 => Just(Whiteout::After)]
}

fn folder(kind: impl Strategy<Value = Kind>) -> impl Strategy<Value = Folder> {
    let xattr = proptest::option::of(select(&["trusted.one", "trusted.two"][..]));
    let entry = (kind, whiteout(), 0..0o7777u32, 0..3u64, xattr).prop_map(
        |(kind, whiteout, mode, owner, xattr)| Entry { kind, whiteout, mode, owner, xattr },
    );
    // Few names, so that layers meet. `a-` sorts between `a` and what `a` holds.
    (btree_map(select(&["a", "a-", "b", "c"][..]), entry, 1..4), whiteout())
}

fn layer() -> impl Strategy<Value = Folder> {
    let devices = vec![EntryType::Char, EntryType::Block, EntryType::Fifo];
    let leaf = prop_oneof![
        3 => Just(Kind::File),
        1 => select(&["/a", "../b", "c", "/fixed"][..]).prop_map(Kind::Symlink),
        2 => any::<Index>().prop_map(Kind::HardLink),
        1 => select(devices).prop_map(Kind::Device),
        1 => Just(Kind::Nothing),
    ];
    let within = |inner: BoxedStrategy<Kind>| {
        prop_oneof![2 => inner.clone(), 3 => folder(inner).prop_map(Kind::Folder)].boxed()
    };
    folder(within(within(leaf.boxed())))
}

struct Writer {
    tar: tar::Builder<Vec<u8>>,
    number: usize,
    files: Vec<String>,
}

impl Writer {
    /// Around `random`, each layer links to a file of the one below and deletes a linked one.
    /// It also writes through a link, and into a folder that it does not list.
    fn layer(number: usize, random: &Folder) -> Vec<u8> {
        let mut it = Self { tar: tar::Builder::new(Vec::new()), number, files: Vec::new() };
        let plain = &Entry {
            kind: Kind::File,
            whiteout: Whiteout::None,
            mode: 0o755,
            owner: 0,
            xattr: None,
        };
        if let Some(below) = number.checked_sub(1) {
            it.files.push(format!("fixed/left-{below}"));
            it.put(
                &format!("fixed/upper-link-{below}"),
                EntryType::Link,
                &it.files[0].clone(),
                plain,
            );
            it.white_out("fixed", &format!("doomed-{below}"));
        } else {
            it.put("./", EntryType::Directory, "", plain);
            it.put("shortcut", EntryType::Symlink, "fixed", plain);
        }
        let doomed = format!("fixed/doomed-{number}");
        it.put(&doomed, EntryType::Regular, "", plain);
        it.put(&format!("fixed/survivor-{number}"), EntryType::Link, &doomed, plain);
        it.put(&format!("shortcut/left-{number}"), EntryType::Regular, "", plain);
        it.put("random", EntryType::Directory, "", plain);
        it.folder("random", random);
        it.tar.into_inner().unwrap()
    }

    fn folder(&mut self, folder: &str, (entries, opaque): &Folder) {
        self.around(*opaque, folder, ".wh..opq", |it| {
            for (name, entry) in entries {
                it.around(entry.whiteout, folder, name, |it| {
                    it.entry(format!("{folder}/{name}"), entry)
                });
            }
        });
    }

    fn around(
        &mut self,
        whiteout: Whiteout,
        folder: &str,
        name: &str,
        write: impl FnOnce(&mut Self),
    ) {
        (whiteout == Whiteout::Before).then(|| self.white_out(folder, name));
        write(self);
        (whiteout == Whiteout::After).then(|| self.white_out(folder, name));
    }

    fn entry(&mut self, path: String, entry: &Entry) {
        match &entry.kind {
            Kind::Folder(held) => {
                self.put(&path, EntryType::Directory, "", entry);
                self.folder(&path, held);
            }
            Kind::HardLink(index) if !self.files.is_empty() => {
                self.put(&path, EntryType::Link, &index.get(&self.files).clone(), entry);
                self.files.push(path);
            }
            Kind::File | Kind::HardLink(_) => {
                self.put(&path, EntryType::Regular, "", entry);
                self.files.push(path);
            }
            Kind::Symlink(target) => self.put(&path, EntryType::Symlink, target, entry),
            Kind::Device(kind) => self.put(&path, *kind, "", entry),
            Kind::Nothing => {}
        }
    }

    fn white_out(&mut self, folder: &str, name: &str) {
        let mut header = tar::Header::new_ustar();
        header.set_size(0);
        header.set_mode(0);
        self.tar.append_data(&mut header, format!("{folder}/.wh.{name}"), &[][..]).unwrap();
    }

    fn put(&mut self, path: &str, kind: EntryType, target: &str, entry: &Entry) {
        let text =
            if kind.is_file() { format!("{path} of {}", self.number) } else { String::new() };
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(kind);
        header.set_size(text.len() as u64);
        header.set_mode(entry.mode);
        header.set_uid(entry.owner);
        header.set_gid(entry.owner * 2);
        header.set_device_major(240).unwrap();
        header.set_device_minor(self.number as u32).unwrap();
        header.set_link_name_literal(target).unwrap();
        let record = entry.xattr.map(|name| format!("SCHILY.xattr.{name}"));
        self.tar.append_pax_extensions(record.iter().map(|key| (&**key, path.as_bytes()))).unwrap();
        self.tar.append_data(&mut header, path, text.as_bytes()).unwrap();
    }
}

#[test]
fn flattening_agrees_with_umoci() {
    let (registry, project) = (Registry::with_passwords(), Project::new(""));
    registry.admit(&project);
    let cases = std::env::var("PROPTEST_CASES").map_or(16, |cases| cases.parse().unwrap());
    let config =
        Config { cases, max_shrink_iters: 100, rng_seed: RngSeed::Fixed(4), ..Config::default() };
    let agree = |stack: Vec<Folder>| {
        let layout = Layout::default();
        let tars: Vec<_> = stack.iter().enumerate().map(|(at, it)| Writer::layer(at, it)).collect();
        let image = |packings: &[Packing]| {
            let layers =
                tars.iter().zip(packings.iter().cycle()).map(|(tar, it)| layout.layer(tar, *it));
            layout.image(&Vec::from_iter(&Vec::from_iter(layers)))
        };
        let mixed = image(&[Packing::Gzip, Packing::Zstd, Packing::Plain]);
        let name = registry.push("os", &layout, &mixed);
        project.set_recipe(&format!("base = '{name}@{}'", mixed.digest()));
        project.build();
        // This umoci reads no zstd.
        project.shell(&format!(
            "umask 022; rm -rf ours theirs; mkdir ours; {UNTAR} -C ours -f out/t.rootfs.tar
            umoci raw unpack --image {:?}:it theirs
            find ours theirs -exec touch --no-dereference --date @0 {{}} +",
            layout.offering(&image(&[Packing::Gzip]))
        ));
        assert_same_lines(&describe(&project.path("ours")), &describe(&project.path("theirs")));
        assert_eq!(project.read("ours/fixed/survivor-0"), "fixed/doomed-0 of 0");
        assert!(!project.path("ours/fixed/doomed-0").exists());
        Ok(())
    };
    TestRunner::new(config).run(&vec(layer(), 2..7), agree).unwrap();
}

#[test]
fn a_recipe_builds_on_its_base() {
    let (registry, layout) = (Registry::with_passwords(), Layout::default());
    let status = "Package: old\nStatus: install ok installed\n\nPackage: netbase\nVersion: 0\n";
    let files = [("usr/motd", "base"), ("junk/a", ""), ("var/lib/dpkg/status", status)];
    let [motd, junk, status] = files.map(|(path, text)| layout.file(path, text, Packing::Gzip));
    let name = registry.push("os:1", &layout, &layout.image(&[&motd, &junk, &status]));
    let recipe = |name| {
        format!(
            "base = '{name}'\nremove = ['/junk']\ndebian.packages = ['netbase']
            file = [{{ path = '/usr/motd', text = 'recipe' }}]"
        )
    };
    let project = Project::with_shared_store(&recipe(&name));
    registry.admit(&project);
    project.run("lock --update");
    let paths = project.build();
    assert!(!paths.contains_key("/junk") && paths.contains_key("/etc/services"));
    assert_eq!(project.image_file("/usr/motd"), "recipe");
    let status = project.image_file("/var/lib/dpkg/status");
    assert_eq!(
        ["Package: old\n", "Package: netbase\n"].map(|it| status.matches(it).count()),
        [1, 1]
    );
    assert_has(&project.read("out/t.spdx.json"), &name);

    let unmerged = layout.image(&[&layout.file("bin/sh", "", Packing::Gzip)]);
    let name = format!("{}@{}", registry.push("os:2", &layout, &unmerged), unmerged.digest());
    project.set_recipe(&recipe(&name));
    project.refuse("build", &["need /bin to be a link to /usr/bin", "recipe.toml:3:"]);
}
