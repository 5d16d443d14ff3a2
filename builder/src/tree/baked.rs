//! Container images baked into the root, as one OCI layout in which they share blobs.

use anyhow::{Context, Result, bail, ensure};
use kimg_firstboot::layout::{BAKED_IMAGES, IMAGE_NAME, SYSTEM_IMAGES, short_name};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Inode, Supplier, SupplierKind, Tree, epoch_text, tar};
use crate::content::{Content, Pack};
use crate::digest::Digest;
use crate::oci::{self, Descriptor, Document, MAX_DOCUMENT};
use crate::recipe::{Arch, Image, ImageName, Located, Process};
use crate::store::Store;
use crate::unpack;

/// An image as it came, so that each of its digests still names it. Of an index's images, only
/// the node's own is there.
pub struct Blobs {
    /// Its index if it has one, else its manifest.
    top: Content,
    others: Vec<Content>,
}

impl Blobs {
    fn new(config: Content, layers: Vec<(String, Content)>) -> Result<Self> {
        let descriptors = layers.iter().map(|(media_type, layer)| describe(media_type, layer));
        let manifest = oci::manifest(describe(oci::CONFIG, &config), descriptors.collect());
        let others = layers.into_iter().map(|(_, layer)| layer).chain([config]).collect();
        Ok(Self { top: Content::new(manifest)?, others })
    }
}

fn describe(media_type: &str, blob: &Content) -> Value {
    oci::descriptor(media_type, &blob.digest(), blob.size())
}

/// The layer is a plain tar: the root compresses it anyway, and a node unpacks it sooner.
pub fn from_tree(tree: &Tree, process: &Process, arch: Arch, store: &Store) -> Result<Blobs> {
    let key = Digest::cache_key(&("layer", tree.digest()));
    let pack = unpack::pack(store, &key, &|_| true, |pack| {
        unpack::add_single_file(pack, tar::reader(tree))
    })?;
    let (_, layer) = pack.contents().next().context("the layer's pack is empty")?;
    let config = Content::new(oci::config(arch, process, &epoch_text(), &[layer.digest()]))?;
    Blobs::new(config, vec![(oci::LAYER.into(), layer)])
}

/// Each pack holds one blob, and the first one the top.
pub fn from_registry(packs: &[Pack]) -> Result<Blobs> {
    let mut blobs = packs.iter().flat_map(Pack::contents).map(|(_, blob)| blob);
    Ok(Blobs { top: blobs.next().context("the image has no manifest")?, others: blobs.collect() })
}

/// Takes `image` from an unpacked OCI layout or `docker save` archive.
pub fn from_archive(archive: &Tree, image: &Located<Image>, arch: Arch) -> Result<Blobs> {
    let read = || match (archive.file("/index.json"), archive.file("/manifest.json")) {
        (Some(index), _) => from_layout(archive, index, &image.name, arch),
        (None, Some(list)) => from_docker_save(archive, list, &image.name, arch),
        (None, None) => bail!("it has neither index.json nor manifest.json"),
    };
    let hint = "make the archive with `skopeo copy … oci-archive:FILE` or `docker save`";
    read().with_context(|| image.problem(format!("cannot bake {}", image.name)).hint(hint))
}

fn from_layout(archive: &Tree, index: &Content, name: &ImageName, arch: Arch) -> Result<Blobs> {
    let blob = |digest: &Digest| {
        let blob = archive.file(&oci::blob_path(digest));
        let blob = blob.with_context(|| format!("it lacks the blob {digest}"))?;
        ensure!(blob.digest() == *digest, "its blob {digest} is damaged");
        Ok(blob.clone())
    };
    let names = |entry: &Descriptor| {
        let annotations = entry.annotations.iter();
        let names = annotations.flat_map(|all| [all.get(IMAGE_NAME), all.get(oci::REF_NAME)]);
        names.flatten().cloned().collect()
    };
    let top = choose(parse::<Document>(index)?.entries_for(arch)?, name, names)?.digest;
    let image = oci::Image::select(top, arch, |_, digest| document(&blob(digest)?))?;
    let layers = image.layers.iter().map(|layer| layer.digest);
    let others = layers.chain([image.manifest, image.config]).map(|digest| blob(&digest));
    Ok(Blobs { top: blob(&top)?, others: others.collect::<Result<_>>()? })
}

fn from_docker_save(archive: &Tree, list: &Content, name: &ImageName, arch: Arch) -> Result<Blobs> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Saved {
        config: String,
        repo_tags: Option<Vec<String>>,
        layers: Vec<String>,
    }
    let file =
        |path: &String| archive.file(path).cloned().with_context(|| format!("it lacks {path}"));
    let saved = choose(parse(list)?, name, |it: &Saved| it.repo_tags.clone().unwrap_or_default())?;
    let config = file(&saved.config)?;
    oci::check_platform(&document(&config)?, arch)?;
    let plain_digests = parse::<Value>(&config)?["rootfs"]["diff_ids"].take();
    let layers = saved.layers.iter().enumerate().map(|(index, path)| {
        let (layer, mut magic) = (file(path)?, [0; 2]);
        std::io::Read::read_exact(&mut layer.reader(), &mut magic)?;
        let suffix = match magic {
            _ if plain_digests[index] == layer.digest().prefixed() => "",
            [0x1f, 0x8b] => "+gzip",
            [0x28, 0xb5] => "+zstd",
            _ => bail!("its layer {path} is damaged"),
        };
        Ok((format!("{}{suffix}", oci::LAYER), layer))
    });
    Blobs::new(config, layers.collect::<Result<_>>()?)
}

/// The only image, or else the one that has `name` or its tag among its names.
fn choose<T>(mut images: Vec<T>, name: &ImageName, names: impl Fn(&T) -> Vec<String>) -> Result<T> {
    ensure!(!images.is_empty(), "it holds no image");
    let is_name = |other: String| {
        name.ends_with(&format!(":{other}"))
            || ImageName::try_from(other).is_ok_and(|it| it == *name)
    };
    let is_chosen = |image: &T| images.len() == 1 || names(image).into_iter().any(is_name);
    let chosen: Vec<_> = (0..images.len()).filter(|&index| is_chosen(&images[index])).collect();
    let in_full = |&&index: &&usize| names(&images[index]).iter().any(|other| **other == **name);
    match (chosen.iter().find(in_full), &chosen[..]) {
        (Some(&index), _) | (None, &[index]) => Ok(images.swap_remove(index)),
        _ => {
            let all: Vec<_> = images.iter().flat_map(names).collect();
            bail!("it holds several images, so `name` must be one of: {}", all.join(", "))
        }
    }
}

fn document(file: &Content) -> Result<Vec<u8>> {
    ensure!(file.size() <= MAX_DOCUMENT, "one of its JSON documents is over 4 MiB");
    Ok(file.bytes()?)
}

fn parse<T: DeserializeOwned>(file: &Content) -> Result<T> {
    oci::parse(&document(file)?)
}

/// Returns each image's name and digest.
pub fn add_layout(
    root: &mut Tree,
    images: Vec<(&Located<Image>, Blobs)>,
) -> Result<Vec<(ImageName, Digest)>> {
    let (mut entries, mut digests) = (inherited_entries(root)?, Vec::<(ImageName, _)>::new());
    for (image, Blobs { top, others }) in images {
        let called = image.name.last_name();
        let is_rival = |other: &str| SYSTEM_IMAGES.contains(&called) && short_name(other) == called;
        if let Some((rival, _)) = digests.iter().find(|(other, _)| is_rival(other)) {
            let cause =
                format!("{rival} is called `{called}` too, and a node runs only one as that");
            bail!(image.problem(cause).hint("`drop` the other, or give this one another `name`"));
        }
        entries.retain(|entry| {
            let name = entry["annotations"][IMAGE_NAME].as_str().unwrap_or_default();
            let is_same = |it: ImageName| it.identity() == image.name.identity();
            !is_rival(name) && !ImageName::try_from(name.to_owned()).is_ok_and(is_same)
        });
        let mut entry = describe(parse::<Document>(&top)?.media_type(), &top);
        entry["annotations"] = json!({ IMAGE_NAME: image.name, oci::REF_NAME: image.name });
        entries.push(entry);
        digests.push((image.name.clone(), top.digest()));
        let name = format!("image {}", image.name);
        let supplier = Supplier::new(name, Some(&image.place), SupplierKind::Other);
        for blob in [top].into_iter().chain(others) {
            let path = format!("{BAKED_IMAGES}/{}", oci::blob_path(&blob.digest()));
            root.put_new(&path, Inode::holding(blob), &supplier)?;
        }
    }
    if !digests.is_empty() {
        let supplier = Supplier::derived("image index");
        for (name, text) in [("index.json", &*oci::index(entries)), ("oci-layout", oci::LAYOUT)] {
            root.put(&format!("{BAKED_IMAGES}/{name}"), Inode::file(text)?, &supplier)?;
        }
    }
    Ok(digests)
}

/// A `base` that is itself a node image has baked images already.
fn inherited_entries(root: &Tree) -> Result<Vec<Value>> {
    let Some(index) = root.file(&format!("{BAKED_IMAGES}/index.json")) else {
        return Ok(Vec::new());
    };
    Ok(parse::<Value>(index)?["manifests"].as_array().cloned().unwrap_or_default())
}
