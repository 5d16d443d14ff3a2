//! Drives apt in a state folder of its own. It keeps the machine's proxies and logins, and nothing
//! that could change which packages are chosen or trusted.

use std::collections::BTreeSet;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use fs_err::os::unix::fs::OpenOptionsExt;
use serde::Serialize;

use super::apt_sources::AptSource;
use super::client;
use crate::digest::Digest;
use crate::lock::Package;
use crate::problem::Problem;
use crate::progress;
use crate::recipe::{Arch, PackageSpec};
use crate::store::{Claim, Shelf, Store};

pub struct Apt {
    /// Its folder as `/proc` names it, since apt cannot read a path with a space or a quote.
    folder: PathBuf,
    _handle: fs_err::File,
    _claim: Claim,
}

#[derive(Serialize)]
pub struct Request<'a> {
    pub packages: BTreeSet<&'a PackageSpec>,
    pub essential: bool,
    pub omit: BTreeSet<&'a PackageSpec>,
}

impl Apt {
    pub fn open(store: &Store, arch: Arch, sources: &[AptSource]) -> Result<Self> {
        let key = Digest::of_value(&("apt", arch, sources));
        let (_claim, folder) = (store.claim(&key)?, store.path(Shelf::Clients, &key));
        fs_err::create_dir_all(&folder)?;
        let _handle = fs_err::File::open(folder)?;
        let folder = fs_err::canonicalize("/proc/self/fd")?.join(_handle.as_raw_fd().to_string());
        let apt = Self { folder, _handle, _claim };
        for folder in ["lists/partial", "archives/partial", "none"] {
            fs_err::create_dir_all(apt.folder.join(folder))?;
        }
        let mut list = String::new();
        for (index, source) in sources.iter().enumerate() {
            let is_armored = source.key.trim_ascii_start().starts_with(b"-----");
            let key =
                apt.folder.join(format!("{index}.{}", if is_armored { "asc" } else { "gpg" }));
            fs_err::write(&key, &source.key)?;
            list += &source_stanza(source, &key);
        }
        // A mirror's URL may hold a password.
        let mut private = fs_err::OpenOptions::new();
        private.write(true).create(true).truncate(true).mode(0o600);
        private.open(apt.folder.join("all.sources"))?.write_all(list.as_bytes())?;
        fs_err::write(apt.folder.join("apt.conf"), configuration(&apt.folder, arch))?;
        fs_err::write(apt.folder.join("preferences"), "")?;
        fs_err::write(apt.folder.join("status"), "")?;

        progress::note("reading the package indexes");
        let hint = "check the network, the mirror, and each repository's suite and key";
        output(apt.command("apt-get").args(["update", "--error-on=any"]))
            .context(Problem::new("apt could not read the package indexes").hint(hint))?;
        Ok(apt)
    }

    /// Everything that `request` needs, at the versions in `keep` where the archive still has them.
    pub fn resolve(&self, request: &Request, keep: &[&Package]) -> Result<Vec<Package>> {
        let pin = |name: &str, version: &str, priority| {
            format!("Package: {name}\nPin: version {version}\nPin-Priority: {priority}\n\n")
        };
        let asked =
            request.packages.iter().filter_map(|it| Some(pin(it.name(), it.version()?, 1001)));
        let kept = keep.iter().map(|package| pin(&package.name, &package.version, 990));
        let barred = request.omit.iter().map(|package| pin(package.name(), "*", -1));
        let preferences: String = barred.chain(asked).chain(kept).collect();
        fs_err::write(self.folder.join("preferences"), preferences)?;
        fs_err::write(self.folder.join("status"), stand_in_for(&request.omit))?;

        let mut install = self.command("apt-get");
        install.args(["install", "--print-uris", "--no-remove", "--"]);
        install.args(request.essential.then_some("?essential"));
        install.args(request.packages.iter().map(|package| &***package));
        let text = output(&mut install)?;
        let uris = text.lines().filter(|line| line.starts_with('\''));
        let mut packages = uris.map(parse_uri_line).collect::<Result<Vec<_>>>()?;
        packages.sort();
        Ok(packages)
    }

    /// The hashes of every version that the archive has of these packages.
    pub fn offered(&self, packages: &[&Package]) -> Result<BTreeSet<Digest>> {
        let names = packages.iter().map(|package| &*package.name);
        let shown = client::run(self.command("apt-cache").args(["show", "--"]).args(names))?;
        let shown = String::from_utf8_lossy(&shown.stdout);
        shown.lines().filter_map(|line| line.strip_prefix("SHA256:")).map(str::parse).collect()
    }

    /// apt resumes what it finds half done in `folder`.
    pub fn download(&self, packages: &[&Package], folder: &Path) -> Result<()> {
        let names = packages.iter().map(|package| format!("{}={}", package.name, package.version));
        output(self.command("apt-get").args(["download", "--"]).args(names).current_dir(folder))?;
        Ok(())
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.arg("--quiet").arg("--config-file").arg(self.folder.join("apt.conf"));
        command
    }
}

fn output(command: &mut Command) -> Result<String> {
    let output = client::run(command)?;
    let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    if !output.status.success() {
        let conflicts = stdout.split_once("unmet dependencies:").map_or("", |(_, rest)| rest);
        bail!("{}", format!("{}\n{conflicts}", stderr.trim()).trim());
    }
    Ok(stdout)
}

fn source_stanza(source: &AptSource, key: &Path) -> String {
    let AptSource { mirror, suite, components, .. } = source;
    let expiry = if mirror.is_snapshot { "Check-Valid-Until: no\n" } else { "" };
    let (url, components, key) = (&mirror.url, components.join(" "), key.display());
    format!(
        "Types: deb\nURIs: {url}\nSuites: {suite}\nComponents: {components}\n\
         Targets: Packages\nSigned-By: {key}\n{expiry}\n"
    )
}

fn configuration(folder: &Path, arch: Arch) -> String {
    let (folder, arch) = (folder.display(), arch.names().debian);
    format!(
        r#"
        #clear APT::Update;
        #clear APT::Default-Release;
        #clear APT::Architectures;
        #clear APT::Solver;
        #clear APT::Get;
        #clear AptCli;
        APT {{
            Architecture "{arch}"; Architectures {{ "{arch}"; }};
            Install-Recommends "false"; Cmd::Pattern-Only "true"; Sandbox::User "root";
            Install-Suggests "false"; Get::Assume-Yes "true";
        }};
        Acquire {{
            Retries "5"; ForceHash "SHA256"; AllowInsecureRepositories "false";
            AllowWeakRepositories "false"; AllowDowngradeToInsecureRepositories "false";
        }};
        Dir::State "{folder}"; Dir::State {{ lists "lists"; status "{folder}/status"; }};
        Dir::Cache "{folder}";
        Dir::Cache {{ archives "archives"; pkgcache "all.bin"; srcpkgcache "sources.bin"; }};
        Dir::Etc {{
            SourceList "{folder}/all.sources"; SourceParts "{folder}/none";
            Preferences "{folder}/preferences"; PreferencesParts "{folder}/none";
        }};
        Debug::NoLocking "true";
        pkgCacheGen::ForceEssential "dpkg";
        "#
    )
}

/// A dpkg status in which `packages` seem to be installed, so that nothing pulls them in.
fn stand_in_for(packages: &BTreeSet<&PackageSpec>) -> String {
    if packages.is_empty() {
        return String::new();
    }
    let provides: Vec<_> = packages.iter().map(|it| format!("{} (= 9999:0)", it.name())).collect();
    format!(
        "Package: kimg-omitted\nStatus: install ok installed\nVersion: 1\nArchitecture: all\n\
         Multi-Arch: foreign\nProvides: {}\n",
        provides.join(", ")
    )
}

/// Reads `'URL' NAME_VERSION_ARCH.deb SIZE SHA256:HASH`.
fn parse_uri_line(line: &str) -> Result<Package> {
    let words: Vec<_> = line.split_whitespace().collect();
    let [_, file, size, hash] = words[..] else { bail!("apt has no SHA-256 hash for a package") };
    let file = percent_encoding::percent_decode_str(file).decode_utf8()?;
    let [name, version, _] = file.split('_').collect::<Vec<_>>()[..] else {
        bail!("apt named a package {file}");
    };
    Ok(Package {
        name: name.to_owned().try_into()?,
        version: version.to_owned().try_into()?,
        size: size.parse()?,
        sha256: hash.trim_start_matches("SHA256:").parse()?,
    })
}
