//! A recipe in the forms that `kimg run` boots, kept in the store.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Policy, Project};
use crate::digest::Digest;
use crate::store::{Shelf, Store};
use crate::tree::Tree;
use crate::tree::export::Fidelity;
use crate::{format, progress};

/// Keeps `kimg store gc` from taking the files while it lives.
pub struct Bootable {
    folder: PathBuf,
    _store: Store,
}

impl Bootable {
    /// The root, unpacked with all its metadata, which needs root.
    pub fn root_folder(recipe: &Path) -> Result<Self> {
        Self::make(recipe, "root", |_, root, folder| {
            // The root has set-uid programs, which the machine's other users must not reach.
            fs_err::set_permissions(folder, Permissions::from_mode(0o700))?;
            fs_err::create_dir(folder.join("image"))?;
            root.export(&folder.join("image"), Fidelity::Full)
        })
    }

    pub fn disk(recipe: &Path) -> Result<Self> {
        Self::make(recipe, "disk", |project, root, folder| {
            let mut options = fs_err::OpenOptions::new();
            let disk =
                options.read(true).write(true).create_new(true).open(folder.join("image"))?;
            format::disk::write(root, &project.recipe, disk.file())?;
            export_kubectl(root, &folder.join("bin"))
        })
    }

    /// The root folder or the raw disk. It is shared, so nothing may write to it.
    pub fn image(&self) -> PathBuf {
        self.folder.join("image")
    }

    /// A disk's own `kubectl`, alone in its folder.
    pub fn kubectl(&self) -> Option<PathBuf> {
        Some(self.folder.join("bin/kubectl")).filter(|path| path.exists())
    }

    fn make(
        recipe: &Path,
        form: &str,
        write: impl Fn(&Project, &Tree, &Path) -> Result<()>,
    ) -> Result<Self> {
        let mut project = Project::open(recipe, Policy::default())?;
        let listings = project.listings(None)?;
        let key = |project: &Project| Digest::of_value(&(form, project.inputs(&listings)));
        let claim = project.store.claim(&key(&project))?;
        if !project.store.path(Shelf::Runs, &key(&project)).exists() {
            project.with_assembly(&listings, |project, assembly| {
                progress::note(format_args!("writing the {form}"));
                let scratch = project.store.scratch_folder()?;
                write(project, &assembly.root, scratch.path())?;
                // Nothing checks these files later, so they must be whole before they have a name.
                nix::unistd::syncfs(fs_err::File::open(scratch.path())?)?;
                let path = project.store.path(Shelf::Runs, &key(project));
                Ok(if path.exists() { Ok(()) } else { fs_err::rename(scratch.path(), path) }?)
            })?;
            project.store.register(&project.recipe.lock_path, form)?;
        }
        drop(claim);
        Ok(Self { folder: project.store.path(Shelf::Runs, &key(&project)), _store: project.store })
    }
}

fn export_kubectl(root: &Tree, folder: &Path) -> Result<()> {
    fs_err::create_dir(folder)?;
    if let Some(kubectl) = root.file("/usr/bin/kubectl") {
        kubectl.write_to(&mut fs_err::File::create(folder.join("kubectl"))?)?;
        fs_err::set_permissions(folder.join("kubectl"), Permissions::from_mode(0o755))?;
    }
    Ok(())
}
