//! Embeds what `kimg` must carry to be complete on its own: the static agent and the built-in
//! recipes. It also fingerprints the builder, whose code is an input of everything it caches.

use std::error::Error;
use std::fmt::Write as _;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use sha2::{Digest, Sha256};
use walkdir::WalkDir;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let workspace = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("..").canonicalize()?;
    let out = PathBuf::from(env::var("OUT_DIR")?);

    let mut builtins = vec![("agent".to_owned(), build_agent(&workspace, &out)?)];
    builtins.extend(files(&workspace, &["images", "recipes"])?);
    builtins.retain(|(name, _)| !name.ends_with(".lock") && !name.contains("/out/"));
    let mut table = String::new();
    for (name, path) in &builtins {
        writeln!(table, "({name:?}, include_bytes!({path:?})),")?;
    }
    fs::write(out.join("builtins.rs"), format!("&[{table}]"))?;

    let code = files(&workspace, &["Cargo.toml", "Cargo.lock", "builder/src", "firstboot"])?;
    let mut fingerprint = Sha256::new();
    for (name, path) in builtins.iter().chain(&code) {
        fingerprint.update(name);
        fingerprint.update(Sha256::digest(fs::read(path)?));
    }
    println!("cargo::rustc-env=KIMG_FINGERPRINT={}", hex::encode(fingerprint.finalize()));
    let agent = Sha256::digest(fs::read(&builtins[0].1)?);
    println!("cargo::rustc-env=KIMG_AGENT_SHA256={}", hex::encode(agent));
    Ok(())
}

/// The files under `roots`, sorted and named from the workspace. Cargo watches each root.
fn files(workspace: &Path, roots: &[&str]) -> Result<Vec<(String, PathBuf)>> {
    let mut found = Vec::new();
    for root in roots.iter().map(|root| workspace.join(root)) {
        println!("cargo::rerun-if-changed={}", root.display());
        for entry in WalkDir::new(root).sort_by_file_name() {
            let path = entry?.into_path();
            if path.is_file() {
                found.push((path.strip_prefix(workspace)?.display().to_string(), path));
            }
        }
    }
    Ok(found)
}

/// Compiles the agent so that its bytes depend on the commit and the toolchain alone.
fn build_agent(workspace: &Path, out: &Path) -> Result<PathBuf> {
    let target = env::var("TARGET")?;
    // Beside the profiles' folders, so that check, test and release builds share one compilation.
    let target_dir = out.ancestors().skip_while(|folder| !folder.ends_with("build")).nth(2);
    let target_dir = target_dir.ok_or("OUT_DIR is not in a build folder")?.join("embedded");
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.or(env::home_dir().map(|home| home.join(".cargo")));
    // A registry's folder is named after its address, which differs behind a mirror.
    let registries = cargo_home.iter().flat_map(|home| fs::read_dir(home.join("registry/src")));
    let mut renames: Vec<_> =
        registries.flatten().flatten().map(|folder| (folder.path(), "/crates")).collect();
    renames.sort();
    renames.extend([(workspace.to_owned(), "/kimg"), (target_dir.clone(), "/target")]);
    let renames = renames.iter().map(|(from, to)| format!("{}={to}", from.display()));

    let mut rust_flags = vec!["-Ctarget-feature=+crt-static".to_owned()];
    rust_flags
        .push(format!("-Clink-arg=-T{}", workspace.join("firstboot/no-unwinding.ld").display()));
    rust_flags.extend(renames.clone().map(|rename| format!("--remap-path-prefix={rename}")));
    let c_flags: Vec<_> = renames.map(|rename| format!("'-ffile-prefix-map={rename}'")).collect();

    let mut cargo = Command::new(env::var("CARGO")?);
    for (name, _) in env::vars_os() {
        if name.to_string_lossy().starts_with("CARGO_PROFILE_") {
            cargo.env_remove(name);
        }
    }
    let status = cargo
        .args(["build", "--locked", "--package", "kimg-firstboot", "--profile", "agent"])
        .args(["--target", &target, "--target-dir"])
        .arg(&target_dir)
        .current_dir(workspace)
        .env("CARGO_ENCODED_RUSTFLAGS", rust_flags.join("\x1f"))
        .env("CFLAGS", c_flags.join(" "))
        .env("CC_SHELL_ESCAPED_FLAGS", "1")
        .env("CARGO_INCREMENTAL", "0")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("the agent did not compile".into());
    }
    Ok(target_dir.join(target).join("agent/kimg-firstboot"))
}
