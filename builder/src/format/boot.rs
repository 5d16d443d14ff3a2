//! What boots a tree: the loader, the kernel, and an initrd whose init is the agent.

use std::io::Write;

use anyhow::{Result, bail};
use cpio::newc::{Builder, ModeFileType};
use kimg_firstboot::image::ImageId;
use kimg_firstboot::image::verity::Verity;
use kimg_firstboot::layout::{AGENT, INITRD_MODULES, SLOT_SIZE_ARGUMENT};

use super::{microcode, uki};
use crate::content::{self, module_object};
use crate::digest::Digest;
use crate::problem::Problem;
use crate::recipe::Recipe;
use crate::tree::{KernelModules, Tree};

/// The kernel silently drops what lies beyond this.
const MAX_CMDLINE: usize = 2047;

pub struct Boot {
    pub loader: Vec<u8>,
    stub: Vec<u8>,
    /// Where the tree has the kernel and the microcode.
    pub taken: Vec<String>,
    pub kernel: Vec<u8>,
    release: String,
    pub initrd: Vec<u8>,
    os_release: Vec<u8>,
}

impl Boot {
    pub fn of(tree: &Tree, recipe: &Recipe) -> Result<Self> {
        let unbootable = |cause: String| {
            let hint = "extend `kimg:base`, or build it with `--format rootfs` or `oci`";
            Problem::new(format!("{} cannot boot: {cause}", recipe.name)).hint(hint)
        };
        let read = |path: &str| match tree.file(path) {
            Some(content) => Ok(content.bytes()?),
            None => bail!(unbootable(format!("it lacks {path}"))),
        };
        let kernel_path = |release: &str| format!("/boot/vmlinuz-{release}");
        let mut kernels = KernelModules::all(tree)?;
        kernels.retain(|kernel| tree.file(&kernel_path(kernel.release)).is_some());
        let modules = match &kernels[..] {
            [only] => only,
            [] => bail!(unbootable("it has no kernel".to_owned())),
            [first, second, ..] => bail!(
                Problem::new(format!(
                    "the image has two kernels, {} and {}",
                    first.release, second.release
                ))
                .hint("`drop` the package of one, such as \"linux-image-cloud-amd64\"")
            ),
        };

        let mut files = vec![("init".to_owned(), read(AGENT)?)];
        for (index, module) in modules.load_order(&recipe.kernel.initrd_modules)?.iter().enumerate()
        {
            let name = format!("{}/{index:03}-{}.ko", &INITRD_MODULES[1..], module.name);
            files.push((name, module_object(module.content.reader())?));
        }
        let efi = |name| format!("/usr/lib/systemd/boot/efi/{name}{}.efi", recipe.arch.names().efi);
        Ok(Self {
            loader: read(&efi("systemd-boot"))?,
            stub: read(&(efi("linux") + ".stub"))?,
            kernel: read(&kernel_path(modules.release))?,
            taken: [&[kernel_path(modules.release)][..], &microcode::folders()].concat(),
            release: modules.release.to_owned(),
            initrd: initrd(&microcode::files(tree)?, &files)?,
            os_release: read("/usr/lib/os-release")?,
        })
    }

    /// About the size of its UKI.
    pub fn size(&self) -> u64 {
        (self.stub.len() + self.kernel.len() + self.initrd.len()) as u64
    }

    /// It ends with the id of the image that it completes.
    pub fn cmdline(
        &self,
        recipe: &Recipe,
        verity: &Verity,
        slot_size: u64,
    ) -> Result<(String, ImageId)> {
        let mut cmdline = format!("{}={verity} {SLOT_SIZE_ARGUMENT}={slot_size}", Verity::ARGUMENT);
        cmdline.extend(recipe.kernel.cmdline.0.iter().flat_map(|argument| [" ", argument]));
        let id = Digest::of(self.uki(&cmdline)?).image_id();
        cmdline += &format!(" {}={id}", ImageId::ARGUMENT);
        if cmdline.len() > MAX_CMDLINE {
            let cause = format!("the kernel's command line is over {MAX_CMDLINE} bytes");
            bail!(Problem::new(cause).hint("shorten `cmdline` under [kernel]"));
        }
        Ok((cmdline, id))
    }

    pub fn uki(&self, cmdline: &str) -> Result<Vec<u8>> {
        // The kernel comes last, since it may unpack itself beyond its own end.
        let sections: [(_, &[u8]); _] = [
            (".osrel", &self.os_release),
            (".cmdline", cmdline.as_bytes()),
            (".uname", self.release.as_bytes()),
            (".initrd", &self.initrd),
            (".linux", &self.kernel),
        ];
        uki::assemble(&self.stub, &sections)
    }
}

type Files = [(String, Vec<u8>)];

fn initrd(microcode: &Files, files: &Files) -> Result<Vec<u8>> {
    let special = vec![
        entry("dev", ModeFileType::Directory, 0o755),
        entry("dev/console", ModeFileType::Char, 0o600).rdev_major(5).rdev_minor(1),
        entry(&INITRD_MODULES[1..], ModeFileType::Directory, 0o755),
    ];
    let mut initrd =
        if microcode.is_empty() { Vec::new() } else { archive(Vec::new(), microcode)? };
    initrd.extend(content::compress(&archive(special, files)?)?);
    Ok(initrd)
}

fn entry(name: &str, kind: ModeFileType, mode: u32) -> Builder {
    Builder::new(name).mode(mode).set_mode_file_type(kind)
}

fn archive(special: Vec<Builder>, files: &Files) -> Result<Vec<u8>> {
    let special = special.into_iter().map(|entry| (entry, &[][..]));
    let regular =
        files.iter().map(|(name, bytes)| (entry(name, ModeFileType::Regular, 0o755), &bytes[..]));
    let mut archive = Vec::new();
    for ((entry, bytes), number) in special.chain(regular).zip(1..) {
        let mut writer = entry.ino(number).write(&mut archive, bytes.len().try_into()?);
        writer.write_all(bytes)?;
        writer.finish()?;
    }
    Ok(cpio::newc::trailer(archive)?)
}
