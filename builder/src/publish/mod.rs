//! `kimg publish`: makes a built disk an image in a cloud. Images are named after their content, so
//! the same bytes are never sent twice.

pub mod aws;
pub mod gce;

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::blocking::Response;
use reqwest::header::HeaderName;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::digest::Digest;
use crate::format::disk;
use crate::progress;
use crate::recipe::{Arch, Recipe};
use crate::web::{self, Failure, Pause};

const PATIENCE: Duration = Duration::from_secs(3600);

/// For a request that carries a part of the image, perhaps beside many others on a slow line.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(300);

static IS_INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on, a first Ctrl-C only fails [`go_on`], so that what was uploaded is deleted.
fn defer_interruption() -> Result<()> {
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, IS_INTERRUPTED.clone())?;
        signal_hook::flag::register(signal, IS_INTERRUPTED.clone())?;
    }
    Ok(())
}

fn go_on() -> Result<()> {
    ensure!(!IS_INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

pub struct Built {
    /// Within what both clouds allow: up to 63 lower-case letters, digits and hyphens.
    name: String,
    arch: Arch,
    file: File,
    size: u64,
    /// The least disk on which it boots, in GiB.
    least_disk: u64,
}

impl Built {
    pub fn open(recipe: &Recipe, path: &Path, sha256: &Digest) -> Result<Self> {
        let plain = recipe.name.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let (name, file) = (format!("kimg-{plain:.40}-{}", sha256.short()), File::open(path)?);
        let size = file.metadata()?.len();
        let least_disk = disk::room_for(recipe, size).div_ceil(1 << 30);
        Ok(Self { name, arch: recipe.arch, size, least_disk, file })
    }

    fn read(&self, start: u64, at_most: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; at_most.min(self.size - start) as usize];
        self.file.read_exact_at(&mut bytes, start)?;
        Ok(bytes)
    }
}

fn variable(names: &[&str]) -> Option<String> {
    names.iter().filter_map(|name| std::env::var(name).ok()).find(|value| !value.is_empty())
}

/// A cloud's own program knows its profiles, single sign-on and roles.
fn ask_program(program: &str, arguments: &str) -> Result<String> {
    let mut command = Command::new(program);
    let output = command.args(arguments.split(' ')).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{program} {arguments}` failed: {}", complaint.trim());
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

/// With the cloud's own words for it.
fn refusal(response: Response) -> Failure {
    let kind = web::header(&response, HeaderName::from_static("x-amzn-errortype"))
        .map(|kind| format!("{kind} "));
    let (failure, mut said) = (Failure::of(&response), kind.unwrap_or_default());
    let _some_of_it_will_do = response.take(1000).read_to_string(&mut said);
    let explained =
        |error| anyhow!("{error:#}: {}", said.split_whitespace().collect::<Vec<_>>().join(" "));
    match failure {
        Failure::Passing(error, pause) => Failure::Passing(explained(error), pause),
        // EBS says both with a 400.
        Failure::Final(error)
            if ["throttl", "failed to read block"]
                .iter()
                .any(|it| said.to_lowercase().contains(it)) =>
        {
            Failure::Passing(explained(error), Pause::Doubling(Duration::from_secs(1)))
        }
        Failure::Final(error) | Failure::Interrupted(error) => Failure::Final(explained(error)),
    }
}

fn await_cloud(what: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    progress::note(format_args!("waiting for {what}"));
    let began = Instant::now();
    while !is_done()? {
        go_on()?;
        ensure!(began.elapsed() < PATIENCE, "waited an hour for {what}");
        std::thread::sleep(
            (began.elapsed() / 4).clamp(Duration::from_millis(200), Duration::from_secs(5)),
        );
    }
    Ok(())
}

fn clean_up(what: &str, outcome: Result<impl Sized>) {
    if let Err(error) = outcome {
        progress::note(format_args!(
            "{what} is left, and costs money until you delete it: {error:#}"
        ));
    }
}
