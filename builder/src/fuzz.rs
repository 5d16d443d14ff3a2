//! Damaged inputs for the builder's parsers, each taken as far as a build or a command takes it.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use serde_json::json;
use tempfile::TempDir;

use crate::digest::Digest;
use crate::format::erofs::Erofs;
use crate::lock::Lock;
use crate::problem::{Document, render};
use crate::recipe::{Arch, ImageName, Recipe, Repository, builtin};
use crate::store::Store;
use crate::tree::Assembler;
use crate::tree::step::Steps;
use crate::unpack::local::Listings;
use crate::{addon, cluster, format, oci};

/// A message must be fit to print, whatever it quotes.
fn is_taken<T>(outcome: anyhow::Result<T>) -> bool {
    outcome.map_err(|error| assert!(!render(&error).is_empty())).is_ok()
}

fn in_file<T>(bytes: &[u8], read: impl FnOnce(&Path) -> anyhow::Result<T>) -> bool {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    is_taken(read(file.path()))
}

/// Builds `recipe` beside the file `input`, and writes its root as EROFS and as a tar.
fn builds(recipe: &str, input: &[u8]) -> bool {
    let folder = TempDir::new().unwrap();
    let build = || {
        fs_err::write(folder.path().join("recipe"), recipe)?;
        fs_err::write(folder.path().join("input"), input)?;
        let recipe = &Recipe::load(&folder.path().join("recipe"))?;
        let (store, lock) = (&Store::open(folder.path())?, &Lock::default());
        let assembler = Assembler { recipe, lock, listings: &Listings::of(recipe, &[])?, store };
        let root = assembler.assemble(&mut Steps::new(&[], &Default::default()))?.root;
        for (path, node) in root.iter() {
            assert!(node.inode.mode <= 0o7777, "{path}");
            assert!(path.parent().is_none_or(|it| root.get(&it).unwrap().is_folder()), "{path}");
        }
        Erofs::plan(&root)?.write(&mut std::io::sink())?;
        format::write_rootfs(&root, std::io::sink())
    };
    is_taken(build())
}

#[test]
fn recipes() {
    let samples = ["base", "calico", "kubernetes", "lab", "local-storage", "metal", "supported"]
        .map(|name| {
            let text =
                str::from_utf8(builtin::file(&format!("recipes/{name}.toml")).unwrap()).unwrap();
            let is_said = |line: &&str| {
                !line.starts_with('#') && !line.starts_with("name = ") || line.contains(':')
            };
            let (head, rest) = text.split_at(text.find("\n[").unwrap_or(text.len()));
            format!("name = 'a'\n{}{rest}", Vec::from_iter(head.lines().filter(is_said)).join("\n"))
        });
    let loads = |text: &&String| in_file(text.as_bytes(), Recipe::load);
    kimg_fuzz::bytes(&Vec::from_iter(samples.iter().filter(loads)), |bytes| {
        in_file(bytes, Recipe::load)
    });
}

#[test]
fn cluster_files() {
    let sample = r#"name = "a"
        control_plane = ["192.0.2.1", "b.test", "c"]
        service_range = "10.96.0.0/28"
        certificate_lifetime = "90d"
        secrets_in = "projects/a/secrets/b"
        ipv6.pod_range = "fd00::/56"
        flags.kubelet.v = 2
        pools.p = { labels = { a = "b" }, taints = [{ key = "a", effect = "NoSchedule" }] }
        hosts.h = { macs = ["52:54:00:00:00:01"], pool = "p", network = "version: 2" }"#;
    kimg_fuzz::text(&[sample], |text| {
        let parse = |text: &str| {
            cluster::file::parse(&Arc::new(Document { name: "c".into(), text: text.into() }))
        };
        is_taken(parse(text).map_err(Into::into).map(|settings| {
            assert!(settings.is_service_address(settings.dns_service().into()));
            assert_eq!(parse(&toml::to_string(&settings).unwrap()).unwrap(), settings);
        }))
    });
}

#[test]
fn image_names_are_complete_once_read() {
    let pinned = format!("a.test:1/b/c:2@{}", Digest::of("").prefixed());
    kimg_fuzz::text(&["app", "[::1]:5000/a__b--c.d:V1", &pinned], |text| {
        let _either = Repository::with_tag(text);
        let Ok(name) = ImageName::try_from(text.to_owned()) else { return false };
        assert_eq!(ImageName::try_from(name.to_string()).unwrap(), name);
        assert!(name.contains(name.last_name()) && name.starts_with(name.identity()));
        true
    });
}

#[test]
fn manifests() {
    let samples = ["recipes/addons/submariner.yaml", "images/addons/kube-router.yaml"];
    kimg_fuzz::bytes(&samples.map(|it| builtin::file(it).unwrap()), |bytes| {
        is_taken(addon::yaml::objects(bytes))
    });
}

#[test]
fn images_documents() {
    let config = br#"{"os":"linux","architecture":"amd64"}"#;
    let mut entry = oci::descriptor(oci::CONFIG, &Digest::of(config), config.len() as u64);
    let manifest = oci::manifest(entry.clone(), vec![entry.clone()]);
    entry = oci::descriptor(oci::CONFIG, &Digest::of(&manifest), manifest.len() as u64);
    entry["platform"] = json!({ "os": "linux", "architecture": "amd64", "variant": "v1" });
    kimg_fuzz::bytes(&[&oci::index(vec![entry]), &manifest], |top| {
        let read = |_, digest: &Digest| {
            let found =
                [top, manifest.as_bytes(), config].into_iter().find(|it| Digest::of(it) == *digest);
            found.map(Vec::from).ok_or(anyhow::anyhow!("absent"))
        };
        is_taken(oci::Image::select(Digest::of(top), Arch::Amd64, read))
    });
}

/// A member for each line: its type as tar has it, its path, mode and owner, and its contents or target.
fn tar_of(listing: &str) -> Option<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    for line in listing.lines() {
        let [kind, path, mode, uid, rest] = *Vec::from_iter(line.splitn(5, ' ')) else {
            return None;
        };
        let (mut header, contents) = (tar::Header::new_gnu(), if kind == "0" { rest } else { "" });
        header.set_entry_type(tar::EntryType::new(*kind.as_bytes().first()?));
        header.set_mode(u32::from_str_radix(mode, 8).ok()?);
        header.set_uid(uid.parse().ok()?);
        header.set_gid(0);
        header.set_device_major(1).and(header.set_device_minor(3)).ok()?;
        header.set_size(contents.len() as u64);
        let records = [("path", path), ("linkpath", rest), ("SCHILY.xattr.user.a", rest)];
        tar.append_pax_extensions(records.map(|(key, value)| (key, value.as_bytes()))).ok()?;
        header.set_cksum();
        tar.append(&header, contents.as_bytes()).ok()?;
    }
    tar.into_inner().ok()
}

const MEMBERS: &str = "5 ./a 755 0 -\n0 ./a/b 4755 7 text\n1 a/c 644 0 ./a/b\n2 a/d 777 0 ../e/f\n\
                       3 e/null 666 0 -\n6 e/pipe 600 0 -\n0 e/f/g 644 0 #!/a/b -x\n2 h 777 0 /e";
const UNPACKING: &str = "name = 'a'\narchive = [{ source = 'input', keep_owners = true }]";

#[test]
fn archives_members() {
    kimg_fuzz::text(&[MEMBERS], |listing| {
        tar_of(listing).is_some_and(|tar| builds(UNPACKING, &tar))
    });
}

#[test]
fn archives_bytes() {
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    let options = zip::write::SimpleFileOptions::default();
    zip.start_file("a/b", options).unwrap();
    zip.write_all(b"text").unwrap();
    zip.add_symlink("c", "a/b", options).unwrap();
    let samples = [zip.finish().unwrap().into_inner(), tar_of("0 a 644 0 b").unwrap()];
    kimg_fuzz::bytes(&samples, |bytes| builds(UNPACKING, bytes));
}

#[test]
fn programs_headers() {
    let program = fs_err::read("/bin/true").unwrap();
    let recipe = "name = 'a'\nfile = [{ path = '/a', source = 'input' }]\nlint.allow = ['/a']";
    // The rest of a small program is code, which nothing reads.
    kimg_fuzz::bytes(&[&program[..2048]], |head| {
        builds(recipe, &[head, &program[2048..]].concat()) && head.starts_with(b"\x7fELF")
    });
}

#[test]
fn the_files_that_configure_a_system() {
    let files = "/etc/passwd\nroot:x:0:0:root:/root:/bin/sh\n\
        ==/etc/group\nroot:x:0:\nadm:x:4:root\n\
        ==/etc/sysusers.d/a.conf\nu a 120:adm \"An a\" /srv/a /bin/sh\ng b -\nm a b\n\
        ==/etc/ld.so.conf\ninclude /etc/ld.so.conf.d/*.conf\n/opt/lib\n\
        ==/usr/lib/systemd/system/a@.service\n[Service]\nUser=a\nExecStart=-/etc/group \\\n a\n\
        [Install]\nWantedBy=b.target\nAlias=c@%i.service\nAlso=a@%i.service\nDefaultInstance=d\n\
        ==/usr/share/pam-configs/a\nDefault: yes\nPriority: 1\nAuth-Type: Primary\nAuth:\n [success=end] a.so\n\
        ==/usr/share/pam/common-auth\n$auth_primary\n";
    kimg_fuzz::text(&[files], |files| {
        let files = files.split("==").filter_map(|file| file.split_once('\n'));
        let files = Vec::from_iter(files.map(|(path, text)| json!({ "path": path, "text": text })));
        let recipe = json!({ "name": "a", "file": files, "services": { "enable": ["a@x"] }, "lint": { "allow": ["/**"] } });
        builds(&toml::to_string(&recipe).unwrap(), b"")
    });
}

#[test]
fn locks() {
    let hash = Digest::of("");
    let sample = format!(
        "version = 1\nagent = '{hash}'\n[[download]]\nurl = 'https://a.test/b'\nsha256 = '{hash}'\n"
    );
    kimg_fuzz::bytes(&[sample], |bytes| {
        in_file(bytes, |path| {
            let lock = Lock::read(path)?;
            fs_err::write(path, lock.text()?)?;
            assert!(Lock::read(path).unwrap() == lock);
            Ok(())
        })
    });
}
