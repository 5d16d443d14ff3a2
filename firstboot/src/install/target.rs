//! Which disk to install on, if any. A disk with data is written only on a new word to wipe it.

use anyhow::{Result, bail};
use kimg_firstboot::config::cloud::{DiskChoice, Install};
use kimg_firstboot::sha256;
use uuid::Uuid;

#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    pub path: String,
    /// Whether it is what `install` describes.
    pub fits: bool,
    pub holds: Holds,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holds {
    Nothing,
    /// A node, with its disk's id.
    Node(Uuid),
    Data,
}

#[derive(Debug, PartialEq)]
pub enum Decision<'a> {
    Write(&'a Candidate),
    Boot(&'a Candidate),
    Wait,
}

/// The disk's id begins with a hash of the word, so that each word wipes once and needs no record.
pub fn disk_id(wipe: Option<&str>, random: Uuid) -> Uuid {
    let mut bytes = random.into_bytes();
    if let Some(word) = wipe {
        bytes[..6].copy_from_slice(&sha256(word)[..6]);
    }
    Uuid::from_bytes(bytes)
}

pub fn decide<'a>(install: &Install, disks: &'a [Candidate]) -> Result<Decision<'a>> {
    let (wanted, wipe) = (&install.disk, install.wipe.as_deref());
    let is_node = |disk: &&Candidate| matches!(disk.holds, Holds::Node(_));
    let has_word =
        |disk: &&Candidate| matches!(disk.holds, Holds::Node(id) if id == disk_id(wipe, id));
    let fitting: Vec<_> = disks.iter().filter(|disk| disk.fits).collect();

    // Paths swap between boots, so a word that was used on any disk is spent.
    if let Some(node) = disks.iter().filter(|it| it.fits || wipe.is_some()).find(has_word) {
        return Ok(Decision::Boot(node));
    }
    if let Some(node) = disks.iter().find(is_node).filter(|_| wipe.is_none()) {
        bail!(
            "{} holds a node, and is not {wanted}, so nothing was changed. Correct `install`, or \
             add `wipe` to it to install anyway",
            node.path
        );
    }
    let blank = fitting.iter().find(|disk| disk.holds == Holds::Nothing);
    let nodes: Vec<_> = fitting.iter().copied().filter(is_node).collect();
    Ok(match (&fitting[..], wanted, &nodes[..], blank) {
        ([], ..) => Decision::Wait,
        ([disk], ..) if disk.holds == Holds::Data && !names_one_disk(wanted) => bail!(
            "{} holds data, and was left alone. To overwrite it, name it by its `serial`, its `wwn` \
             or a path under /dev/disk/by-id, and add `wipe`",
            disk.path
        ),
        ([disk], ..) if wipe.is_some() || disk.holds == Holds::Nothing => Decision::Write(disk),
        ([disk], ..) => bail!(
            "{} holds data, and was left alone. To overwrite it, add `wipe` to `install`",
            disk.path
        ),
        (_, DiskChoice::Size(..), [node], _) => Decision::Write(node),
        (_, DiskChoice::Size(..), [], Some(blank)) => Decision::Write(blank),
        _ => bail!("{} disks fit `install`, and none was changed: name one", fitting.len()),
    })
}

/// A size, a bay or a name like `/dev/sda` can come to mean a data volume, as when the boot disk dies.
fn names_one_disk(choice: &DiskChoice) -> bool {
    match choice {
        DiskChoice::Serial(_) | DiskChoice::Wwn(_) => true,
        DiskChoice::Path(path) => path.as_str().starts_with("/dev/disk/by-id/"),
        DiskChoice::Size(..) => false,
    }
}

#[cfg(test)]
mod tests {
    use kimg_firstboot::config::user_data::UserData;

    use super::Holds::*;
    use super::*;

    /// The disks that fit come first.
    fn outcome(install: &str, fitting: &[Holds], others: &[Holds]) -> String {
        let text = format!("#cloud-config\ninstall: {{{install}}}");
        let install = UserData::parse(text.as_bytes()).unwrap().cloud_config.install.unwrap();
        let disk = |(index, &holds): (usize, _)| Candidate {
            path: index.to_string(),
            fits: index < fitting.len(),
            holds,
        };
        let disks: Vec<_> = fitting.iter().chain(others).enumerate().map(disk).collect();
        match decide(&install, &disks) {
            Ok(Decision::Write(disk)) => format!("write {}", disk.path),
            Ok(Decision::Boot(disk)) => format!("boot {}", disk.path),
            Ok(Decision::Wait) => "wait".into(),
            Err(_) => "refuse".into(),
        }
    }

    #[test]
    fn data_is_overwritten_only_on_a_word_that_is_new() {
        let node = |word| Node(disk_id(word, Uuid::max()));
        let (plain, wiped) = (node(None), node(Some("one")));
        for (install, fitting, others, expected) in [
            ("serial: s", &[Nothing][..], &[Data][..], "write 0"),
            ("serial: s", &[], &[Nothing], "wait"),
            ("serial: s", &[Data], &[Nothing], "refuse"),
            ("serial: s", &[plain], &[], "boot 0"),
            ("serial: s", &[wiped], &[], "boot 0"),
            ("serial: s", &[Nothing, Nothing], &[], "refuse"),
            ("path: /dev/sda", &[Nothing], &[plain], "refuse"),
            ("serial: s, wipe: one", &[Data], &[], "write 0"),
            ("serial: s, wipe: one", &[plain], &[], "write 0"),
            ("serial: s, wipe: one", &[wiped], &[], "boot 0"),
            ("serial: s, wipe: two", &[wiped], &[], "write 0"),
            ("path: /dev/sda, wipe: one", &[Data], &[wiped], "boot 1"),
            ("path: /dev/sda, wipe: two", &[Data], &[wiped], "refuse"),
            ("path: /dev/disk/by-path/a, wipe: one", &[Data], &[], "refuse"),
            ("size: 1G.., wipe: one", &[Data], &[], "refuse"),
            ("size: 1G..", &[Data, Nothing], &[], "write 1"),
            ("size: 1G..", &[Nothing, plain], &[], "boot 1"),
            ("size: 1G.., wipe: one", &[Data, Nothing, plain], &[], "write 2"),
            ("size: 1G.., wipe: one", &[Data, Data], &[], "refuse"),
        ] {
            assert_eq!(outcome(install, fitting, others), expected, "{install} {fitting:?}");
        }
    }
}
