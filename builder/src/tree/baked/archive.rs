//! Finds an image in an archive that another tool wrote.

use anyhow::{Context, Result, bail, ensure};
use kimg_firstboot::layout::IMAGE_NAME;
use serde::Deserialize;
use serde_json::Value;

use super::{Blobs, document, parse};
use crate::content::Content;
use crate::digest::Digest;
use crate::oci::{self, Descriptor, Document};
use crate::recipe::{Arch, Image, ImageName, Located};
use crate::tree::Tree;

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
