//! Runs the Helm that the lock pins, with none of the user's settings.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fs_err::os::unix::fs::OpenOptionsExt;
use kimg_firstboot::addon::title;
use serde_json::{Map, Value};
use tempfile::TempDir;

use crate::addon::yaml;
use crate::digest::Digest;
use crate::problem::Problem;
use crate::progress;
use crate::recipe::{Addon, Origin};
use crate::source::client;
use crate::store::Store;
use crate::unpack::{Input, Packaging};

/// Long enough for a chart that writes the time to show it.
const BETWEEN_RENDERINGS: Duration = Duration::from_secs(1);

pub struct Helm {
    /// Holds the program.
    home: TempDir,
}

impl Helm {
    pub fn unpack(store: &Store, archive: Digest, origin: &Origin) -> Result<Self> {
        let packaging =
            if matches!(origin, Origin::Conda(_)) { Packaging::Conda } else { Packaging::Archive };
        let pack =
            Input::Download(archive, packaging).pack(store, &|it| it.path.ends_with("/helm"))?;
        let (_, program) =
            pack.contents().find(|(path, _)| path.ends_with("/helm")).context("it has none")?;
        let (home, mut options) = (store.scratch_folder()?, fs_err::OpenOptions::new());
        let mut file =
            options.write(true).create(true).mode(0o700).open(home.path().join("helm"))?;
        std::io::copy(&mut program.reader(), &mut file)?;
        Ok(Self { home })
    }

    pub fn render(
        &self,
        addon: &Addon,
        chart: &Path,
        values: &Map<String, Value>,
        kubernetes: Option<&str>,
    ) -> Result<Vec<u8>> {
        progress::note(format_args!("rendering {}", addon.name));
        let home = self.home.path();
        fs_err::write(home.join("values.json"), serde_json::to_vec(values)?)?;
        let mut helm = Command::new(home.join("helm"));
        helm.env_clear().env("HOME", home).current_dir(home);
        helm.args(["template", &addon.name])
            .arg(chart)
            .arg(format!("--namespace={}", addon.namespace));
        helm.args(["--include-crds", "--skip-tests", "--values=values.json"]);
        helm.args(kubernetes.map(|version| format!("--kube-version={version}")));
        let mut render = || {
            let output = client::run(&mut helm)?;
            let said = String::from_utf8_lossy(&output.stderr);
            ensure!(output.status.success(), "{}", said.trim());
            Ok(output.stdout)
        };
        let first = render()?;
        std::thread::sleep(BETWEEN_RENDERINGS);
        let second = render()?;
        if first != second {
            let others = yaml::objects(&second[..])?;
            let differing = yaml::objects(&first[..])?.into_iter().find(|it| !others.contains(it));
            let cause = format!(
                "{} differs each time",
                differing.as_ref().map_or("its text".into(), title)
            );
            bail!(
                Problem::new(cause)
                    .hint("give what is random or dated as a value, or switch it off")
            );
        }
        Ok(first)
    }
}
