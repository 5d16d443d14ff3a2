//! Steps: commands that run inside the tree. What one changed is kept as a layer, which the lock
//! pins like a download, so a step runs only when its command or its tree is new.

mod changes;
pub mod sandbox;

use std::io;

use anyhow::{Result, bail};

use super::derive::Package;
use super::export::Fidelity;
use super::{Inode, Supplier, SupplierKind, Tree, layer, tar};
use crate::digest::Digest;
use crate::lock;
use crate::lock::Locking;
use crate::problem::{Place, Problem};
use crate::progress;
use crate::recipe::Recipe;
use crate::store::{Store, upkeep};
use crate::unpack::{Input, Packaging};

pub struct Steps<'a> {
    old: &'a [lock::Step],
    locking: &'a Locking,
    /// The pins of the steps taken so far.
    pub pins: Vec<lock::Step>,
}

struct Command<'a> {
    name: String,
    run: String,
    place: Option<&'a Place>,
}

impl<'a> Steps<'a> {
    pub fn new(old: &'a [lock::Step], locking: &'a Locking) -> Self {
        Self { old, locking, pins: Vec::new() }
    }

    /// Tells whether there were any.
    pub(super) fn run_all(
        &mut self,
        tree: &mut Tree,
        recipe: &Recipe,
        packages: &[Package],
        store: &Store,
    ) -> Result<bool> {
        let scripts = packages
            .iter()
            .filter(|package| package.runs_scripts(recipe))
            .map(|it| Command { name: it.name.clone(), run: it.script_command(), place: None });
        let steps = recipe.steps.iter().zip(1..).map(|(step, number)| Command {
            name: step.name.as_ref().map_or(number.to_string(), ToString::to_string),
            run: step.run.clone(),
            place: Some(&step.place),
        });
        for command in scripts.chain(steps) {
            let pin = self.pin(&command, tree, store)?;
            let name = format!("step {}", command.name);
            let pack = Input::Download(pin.sha256, Packaging::Layer).pack(store, &|_| true)?;
            layer::apply(tree, &pack, &Supplier::new(name, command.place, SupplierKind::Step))?;
            self.pins.push(pin);
        }
        if self.pins != self.old {
            self.locking.permit("it pins other steps", None)?;
        }
        Ok(!self.pins.is_empty())
    }

    fn pin(&self, command: &Command, tree: &Tree, store: &Store) -> Result<lock::Step> {
        let Command { name, place, .. } = command;
        let input = Digest::of_value(&(&command.run, tree.digest()));
        let old = self.old.iter().find(|pin| pin.input == input && !self.locking.updates(name));
        let pinned = old.map(|pin| pin.sha256);
        if pinned.is_none() {
            self.locking
                .permit(format_args!("step {name} or the files before it changed"), *place)?;
        }
        let sha256 = match pinned.filter(|sha256| store.has(sha256)) {
            Some(stored) => stored,
            None => run(command, tree, store)?,
        };
        if pinned.is_some_and(|pinned| pinned != sha256) {
            let cause = format!("step {name} made other files than the lock pins");
            let hint =
                format!("make it deterministic, or accept them: `kimg lock --update {name}`");
            bail!(Problem::new(cause).at(*place).hint(hint));
        }
        Ok(lock::Step { name: name.clone(), input, sha256 })
    }
}

/// Returns the digest of the layer, now in the store.
fn run(command: &Command, tree: &Tree, store: &Store) -> Result<Digest> {
    let Command { name, place, .. } = command;
    progress::note(format_args!("running step {name}"));
    if tree.file("/bin/sh").is_none() {
        let cause = format!("step {name} needs /bin/sh in the image");
        bail!(Problem::new(cause).at(*place).hint("extend `kimg:base`, or add a shell"));
    }
    let mut visible = tree.clone();
    for folder in sandbox::MOUNTS {
        visible.put_new(folder, Inode::folder(), &Supplier::derived("mount point"))?;
    }
    let scratch = store.scratch_folder()?;
    let root = scratch.path().join("root");
    let attempt = || {
        fs_err::create_dir(&root)?;
        visible.export(&root, Fidelity::Unprivileged)?;
        let before = changes::Snapshot::take(&root, &visible)?;
        let status = sandbox::run(&root, &command.run)?;
        if !status.success() {
            let hint = "see its output above; a step has no network, and no user but root";
            bail!(Problem::new(format!("step {name} failed ({status})")).at(*place).hint(hint));
        }
        let layer = before.layer(&root, &visible, store)?;
        let mut file = store.scratch_file()?;
        io::copy(&mut tar::reader(&layer), &mut io::BufWriter::new(&mut file))?;
        let digest = Digest::of_file(file.path())?;
        store.admit(file.path(), &digest)?;
        Ok(digest)
    };
    let outcome = attempt();
    upkeep::remove(scratch.path())?;
    outcome
}
