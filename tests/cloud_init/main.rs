//! `kimg check` reads metadata as a node does. Here Debian's cloud-init judges what it reads.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use kimg_tests::{assert_has, attempt, kimg, shell, succeed, target_folder, workspace};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Where `scripts/setup test` unpacks it.
fn package() -> PathBuf {
    target_folder().join("tools/cloud-init")
}

fn sample(name: &str) -> String {
    fs::read_to_string(workspace().join("tests/cloud_init").join(name)).unwrap()
}

fn saved_as(name: &str, text: &str) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    fs::write(&path, text).unwrap();
    (folder, path)
}

fn judge(question: &str, text: &str) -> Value {
    // cloud-init would fetch it.
    assert!(!text.starts_with("#include"));
    let (_folder, file) = saved_as("input", text);
    let mut python = Command::new("/usr/bin/python3");
    python.arg(workspace().join("tests/cloud_init/judge.py")).arg(package()).arg(question);
    serde_json::from_str(&succeed(python.stdin(File::open(file).unwrap()))).unwrap()
}

fn check(name: &str, text: &str) -> Result<Value, String> {
    let (_folder, file) = saved_as(name, text);
    Ok(serde_json::from_str(&attempt(kimg().args(["check", "--json"]).arg(file))?).unwrap())
}

/// `actual` may have more keys than `expected`, at any depth.
fn agrees(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Object(_), Value::Object(table)) => {
            table.iter().all(|(key, expected)| agrees(&actual[key], expected))
        }
        (Value::Array(actual), Value::Array(expected)) => {
            actual.len() == expected.len() && actual.iter().zip(expected).all(|(a, b)| agrees(a, b))
        }
        _ => actual == expected,
    }
}

fn assert_read_as_cloud_init_does(name: &str, text: &str) {
    let (ours, theirs) = (check("user-data", text).unwrap(), judge("meaning", text));
    assert!(agrees(&ours, &theirs["expected"]), "{name}: {ours:#}\n{theirs:#}");

    let refused = ours["refused"].as_array().unwrap().iter().map(|it| it["what"].as_str().unwrap());
    let (keys, parts): (Vec<_>, Vec<_>) = refused.partition(|what| what.starts_with('`'));
    assert_eq!(json!(parts.len()), theirs["other_parts"], "{name}: {parts:?}");
    for key in theirs["left"].as_array().unwrap() {
        let ending = format!("{}`", key.as_str().unwrap());
        assert!(keys.iter().any(|what| what.ends_with(&ending)), "{name}: {key} is dropped");
    }
}

#[test]
fn each_example_gives_cloud_inits_result_or_a_named_refusal() {
    let folder = package().join("usr/share/doc/cloud-init/examples");
    let names = shell(&folder, "ls *.txt* seed/user-data");
    assert!(names.lines().count() > 30, "{names}");
    for name in names.lines() {
        let text = shell(&folder, &format!("zcat --force {name}")) + "\n";
        let error = || check("user-data", &text).unwrap_err();
        match name {
            // These are prose.
            "kernel-cmdline.txt" | "plain-ignored.txt" => assert_has(&error(), "line 1 is not"),
            // Only a node fetches, and the tests of nodes show it.
            "include.txt" | "include-once.txt" => drop(check("user-data", &text).unwrap()),
            // Its base64 is cut short with dots, which Python skips.
            "cloud-config-write-files.txt" => {
                assert_has(&error(), "`write_files.0.content` is not base64");
                let whole = text.replace("....", "").replace("...", "");
                assert_read_as_cloud_init_does(name, &whole);
                assert_read_as_cloud_init_does(name, &whole.replace("path: ", "path: /opt"));
            }
            _ => assert_read_as_cloud_init_does(name, &text),
        }
    }
}

#[test]
fn parts_merge_as_in_cloud_init() {
    let first = "runcmd: [a, b]\nntp: {servers: [one], pools: [pool]}\nbootcmd: [c]";
    let second = "runcmd: [[d, e]]\nntp: {servers: [two]}\nssh_authorized_keys: [key]";
    for (header, key) in [
        ("", ""),
        ("Merge-Type: list(append)+dict(no_replace,recurse_list)+str()\n", ""),
        ("X-Merge-Type: dict(recurse_array)+list(prepend)\n", ""),
        ("", "merge_how: dict(recurse_list)+list()"),
        ("", "merge_type: dict(no_replace)"),
        (
            "",
            "merge_how: [{name: list, settings: [append]}, {name: dict, settings: [recurse_list]}]",
        ),
    ] {
        let text = format!(
            "Content-Type: multipart/mixed; boundary=B\nMIME-Version: 1.0\n\n\
             --B\nContent-Type: text/cloud-config\n\n{first}\n\
             --B\nContent-Type: text/plain\n{header}\n#cloud-config\n{second}\n{key}\n--B--\n"
        );
        assert_read_as_cloud_init_does(&format!("{header}{key}"), &text);
    }
}

fn networkd_files(config: &str) -> BTreeMap<String, String> {
    serde_json::from_value(check("network-config", config).unwrap()).unwrap()
}

/// cloud-init writes bonds, bridges and VLANs only for netplan, whose format is version 2.
#[test]
fn a_network_config_means_the_same_as_cloud_inits_conversion_of_it() {
    for name in ["version-1.yaml", "openstack.json"] {
        let config = sample(name);
        let ours = networkd_files(&config);
        let mut theirs = networkd_files(judge("netplan", &config).as_str().unwrap());
        if name == "openstack.json" {
            // It names each interface what it is called already.
            theirs.retain(|name, _| !name.ends_with(".link"));
        }
        assert_eq!(ours, theirs, "{name}");
        assert!(ours.contains_key("10-kimg-bond0.20.netdev"));
    }
}

/// The settings that decide where packets go. A route is one fact.
fn facts(file: &str) -> BTreeSet<String> {
    let mut facts = BTreeSet::new();
    for section in file.split('[') {
        let settings: Vec<_> = section.lines().filter_map(|line| line.split_once('=')).collect();
        if section.starts_with("Route]") {
            let chosen = settings.iter().filter(|(_, value)| !value.ends_with("/0"));
            facts.insert(format!("{:?}", chosen.collect::<BTreeSet<_>>()));
        }
        for (key, values) in settings {
            if ["Address", "DHCP", "DNS", "Domains", "MTUBytes"].contains(&key) {
                facts.extend(values.split(' ').map(|value| format!("{key}={value}")));
            }
        }
    }
    facts
}

#[test]
fn addresses_routes_and_resolvers_agree_with_cloud_inits_networkd_files() {
    for name in ["version-1.yaml", "version-2.yaml"] {
        let (ours, theirs) = (networkd_files(&sample(name)), judge("networkd", &sample(name)));
        let theirs = theirs.as_object().unwrap();
        let is_network = |file: &&String| Path::new(file).extension().unwrap() == "network";
        assert_eq!(ours.keys().filter(is_network).count(), theirs.len());
        for (link, file) in theirs {
            let own = &ours[&format!("10-kimg-{link}.network")];
            assert_eq!(facts(own), facts(file.as_str().unwrap()), "{name}: {link}");
        }
    }
}
