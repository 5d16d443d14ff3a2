//! Follows `extends`, and reads each recipe that it finds.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use toml::de::{DeTable, Deserializer};

use super::located::Layer;
use super::merge::Written;
use super::vars::{self, Vars};
use super::{Home, LocalPath, Located, Recipe, builtin};
use crate::digest::Digest;
use crate::problem::{Document, Problem, nearest};
use crate::toml_file;

const MAX_RECIPES: usize = 100;

/// What must be known of every layer before any can be read in full.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Head {
    extends: Vec<Located<LocalPath>>,
    vars: Vars,
}

#[derive(Default)]
struct Loader {
    /// The recipes being read, outermost first, each with its name.
    open: Vec<(LocalPath, String)>,
    done: Vec<LocalPath>,
    /// One for each that is done.
    layers: Vec<Layer>,
    documents: Vec<(LocalPath, Arc<Document>)>,
    vars: Vars,
}

impl Recipe {
    /// Reads the recipe at `path`, which may also be a built-in one like `kimg:lab`.
    pub fn load(path: &Path) -> Result<Self> {
        Self::load_from(path, Home::Folder(path.parent().unwrap_or(path).to_owned()))
    }

    pub fn load_from(path: &Path, home: Home) -> Result<Self> {
        let builtin = path.to_str().and_then(|path| path.strip_prefix(builtin::PREFIX));
        let (top, lock_path) = match builtin {
            Some(name) => (LocalPath::Builtin(name.to_owned()), format!("{name}.lock").into()),
            None => {
                let file = path.file_name().unwrap_or(path.as_os_str());
                (LocalPath::Disk(file.into()), toml_file::companion(path, "lock"))
            }
        };
        let mut loader = Loader::default();
        loader.visit(&home, &top, None)?;

        let Loader { layers, documents, vars, .. } = loader;
        let is_used =
            |name: &str| layers.iter().any(|it| it.document.text.contains(&format!("${{{name}}}")));
        vars::check_spelling(&vars, is_used)?;
        let written = layers.iter().map(|layer| read(layer, &vars)).collect::<Result<_, _>>()?;
        let texts: Vec<_> = layers.iter().map(|it| (&it.file, &it.document.text)).collect();
        let meaning = super::merge::merge(written).with_context(|| path.display().to_string())?;
        Ok(Self {
            home,
            documents,
            lock_path,
            text_digest: Digest::of_value(&texts),
            rank: layers.len(),
            meaning,
        })
    }
}

impl Loader {
    fn visit(
        &mut self,
        home: &Home,
        file: &LocalPath,
        wanted_by: Option<&Located<LocalPath>>,
    ) -> Result<()> {
        let place = wanted_by.map(|entry| &entry.place);
        let (identity, document) = match home.locate(file)? {
            LocalPath::Builtin(name) => {
                (file.clone(), read_builtin(&name).map_err(|e| e.at(place))?)
            }
            LocalPath::Disk(path) => {
                if !path.is_file() {
                    let hint = "check the path; built-in recipes are named like `kimg:lab`";
                    let cause = format!("there is no recipe at {}", path.display());
                    bail!(Problem::new(cause).at(place).hint(hint));
                }
                let identity = LocalPath::Disk(fs_err::canonicalize(&path)?);
                let known = self.done.iter().position(|done| *done == identity);
                let known = known.map(|position| self.layers[position].document.clone());
                (identity, known.map_or_else(|| toml_file::read(&path), Ok)?)
            }
        };
        if let Some(start) = self.open.iter().position(|(open, _)| *open == identity) {
            let names: Vec<_> = self.open[start..].iter().map(|(_, name)| name.as_str()).collect();
            let cause = format!("`extends` makes a cycle: {} → {}", names.join(" → "), names[0]);
            bail!(Problem::new(cause).at(place).hint("move what they share into a third recipe"));
        }
        if let Some(position) = self.done.iter().position(|done| *done == identity) {
            self.documents.push((file.clone(), self.layers[position].document.clone()));
            return Ok(());
        }
        if self.open.len() + self.done.len() == MAX_RECIPES {
            let cause = format!("`extends` reaches over {MAX_RECIPES} recipes");
            bail!(Problem::new(cause).at(place).hint("join some of them"));
        }

        self.documents.push((file.clone(), document.clone()));
        let mut layer = Layer { document, file: file.clone(), rank: 0 };
        let head: Head = layer.reading(|| toml_file::parse(&layer.document))?;
        self.open.push((identity, layer.document.name.clone()));
        head.extends.iter().try_for_each(|parent| self.visit(home, parent, Some(parent)))?;
        self.done.extend(self.open.pop().map(|(identity, _)| identity));
        self.vars.extend(head.vars);
        layer.rank = self.done.len();
        self.layers.push(layer);
        Ok(())
    }
}

fn read_builtin(name: &str) -> Result<Arc<Document>, Problem> {
    let Some(bytes) = builtin::file(&format!("recipes/{name}.toml")) else {
        let all: Vec<_> = builtin::recipe_names().map(|name| format!("kimg:{name}")).collect();
        let hint = match nearest(name, builtin::recipe_names()) {
            Some(likely) => format!("did you mean `kimg:{likely}`?"),
            None => format!("use one of {}", all.join(", ")),
        };
        return Err(Problem::new(format!("no built-in recipe is named `{name}`")).hint(hint));
    };
    let text = String::from_utf8_lossy(bytes).into_owned();
    Ok(Arc::new(Document { name: format!("kimg:{name}"), text }))
}

fn read(layer: &Layer, vars: &Vars) -> Result<Written, Problem> {
    let explain = |error| toml_file::explain(&layer.document, &error);
    let mut table = DeTable::parse(&layer.document.text).map_err(explain)?;
    vars::fill(table.get_mut(), vars, &layer.document)?;
    layer.reading(|| Written::deserialize(Deserializer::from(table))).map_err(explain)
}
