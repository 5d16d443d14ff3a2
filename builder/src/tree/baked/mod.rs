//! Container images baked into the root, as one OCI layout in which they share blobs.

mod archive;

use anyhow::{Context, Result, bail, ensure};
pub use archive::from_archive;
use kimg_firstboot::layout::{BAKED_IMAGES, IMAGE_NAME, SYSTEM_IMAGES, short_name};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Inode, Supplier, SupplierKind, Tree, epoch_text, tar};
use crate::content::{Content, Pack};
use crate::digest::Digest;
use crate::oci::{self, Document, MAX_DOCUMENT};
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
