//! Images from a real registry: what is pinned, how often it is asked, and how it is reached.

use kimg_tests::image::{Layout, Packing};
use kimg_tests::project::Project;
use kimg_tests::registry::{ALIAS, PASSWORD, REFRESH_TOKEN, Registry, USER, encoded_login};
use kimg_tests::server::{Reply, Server};
use kimg_tests::{assert_has, relay};
use serde_json::json;

use crate::images::inspect;
use crate::{noise, sha256};

pub fn baking(names: &[&str]) -> String {
    names.iter().map(|name| format!("[[image]]\nref = '{name}'\n")).collect()
}

/// Pushes an image whose one file holds `text`, and returns its name and digest.
pub fn push_text(registry: &Registry, name: &str, text: &str) -> (String, String) {
    let layout = Layout::default();
    let image = layout.image(&[&layout.file("text", text, Packing::Gzip)]);
    (registry.push(name, &layout, &image), image.hex().to_owned())
}

#[test]
fn the_nodes_platform_is_pinned_fetched_once_and_baked() {
    let (registry, layout) = (Registry::with_tokens(), Layout::default());
    let shared = layout.file("shared", noise(1, 300_000), Packing::Gzip);
    let [own, foreign] = ["own", "foreign"].map(|name| layout.file(name, name, Packing::Gzip));
    let ours = layout.image(&[&shared, &own]);
    let other = |arch| layout.image_with(&[&foreign], arch, json!({}));
    let (arm, newer) = (other("arm64"), other("amd64"));
    let index = layout.index(&[
        ("unknown/unknown", &other("unknown")),
        ("linux/arm64/v8", &arm),
        ("linux/amd64/v3", &newer),
        ("linux/amd64", &ours),
    ]);
    let lone = layout.image(&[&shared, &layout.file("lone", "", Packing::Zstd)]);
    let multi = registry.push("multi:1", &layout, &index);
    let single = registry.push("team/single", &layout, &lone);
    let list = layout.index(&[("linux/arm64", &arm), ("linux/amd64", &ours)]);
    registry.shell(&format!(
        "skopeo --insecure-policy copy -q --all --format v2s2 oci:{:?} docker://$registry/docker:1
        skopeo inspect --raw docker://$registry/docker:1 | grep docker.distribution.manifest.list",
        layout.offering(&list)
    ));
    let docker = format!("{}/docker@{}", registry.host, registry.digest_of("docker:1"));

    let project = Project::new(&baking(&[&multi, &single, &docker]));
    registry.admit(&project);
    let before = registry.requests().len();
    let paths = project.build();
    let requests = registry.requests();
    let count = |hex| requests[before..].iter().filter(|it| it.contains(hex)).count();
    assert_eq!([shared.hex(), own.hex(), foreign.hex()].map(count), [1, 1, 0]);
    assert_eq!(paths.keys().filter(|path| path.contains("/sha256/")).count(), 10);
    let lock = project.read("recipe.lock");
    assert_has(&lock, &format!("index = \"{}\"\nmanifest = \"{}\"", index.hex(), ours.hex()));
    assert_has(&lock, &format!("ref = \"{single}:latest\"\narch = \"amd64\"\nmanifest = "));
    assert_eq!(inspect(&project, "", &multi)["Layers"], json!([shared.digest(), own.digest()]));
    assert_has(&project.read("out/t.spdx.json"), index.hex());

    project.run("build -o again");
    project.write("second.toml", format!("name = 'second'\n{}", baking(&[&single, &multi])));
    project.run("build second.toml --format rootfs");
    project.run("store gc");
    project.run("build --offline -o after-collecting");
    assert_eq!(registry.requests(), requests);

    project.set_recipe(&format!("arch = 'arm64'\n{}", baking(&[&multi])));
    project.run("lock");
    assert_has(&project.read("recipe.lock"), arm.hex());
    project.set_recipe(&baking(&[&registry.push(
        "arm",
        &layout,
        &layout.index(&[("linux/arm64", &arm)]),
    )]));
    project.refuse("lock", &["no image for linux/amd64, only for linux/arm64", "recipe.toml:3:"]);
    project.set_recipe(&baking(&[&format!("{single}:absent")]));
    project.refuse("lock", &["cannot lock", "404 Not Found", "recipe.toml:3:"]);
}

#[test]
fn a_moved_tag_changes_nothing_until_it_is_updated() {
    let registry = Registry::with_passwords();
    let (app, old) = push_text(&registry, "app:1", "old");
    let (other, kept) = push_text(&registry, "other:1", "kept");
    let project = Project::new(&baking(&[&app, &other]));
    registry.admit(&project);
    project.build();
    let (sums, lock) = (project.sums("out"), project.read("recipe.lock"));

    let (_, new) = push_text(&registry, "app:1", "new");
    push_text(&registry, "other:1", "moved");
    assert_eq!((project.clean_sums(), project.read("recipe.lock")), (sums.clone(), lock));
    let moved = format!("~ image {app}  {} → {}", &old[..12], &new[..12]);
    assert_has(&project.progress("lock --update app"), &moved);
    assert_has(&project.read("recipe.lock"), &kept);
    project.build();
    assert_ne!(project.sums("out"), sums);

    project.write("recipe.lock", project.read("recipe.lock").replace(&new, &old));
    project.refuse("build", &["disagrees with its manifest", "kimg lock --update"]);
    assert_has(&project.progress("lock --update"), &format!("~ image {other}"));
}

#[test]
fn logins_come_from_dockers_and_podmans_settings() {
    let registry = Registry::with_tokens();
    let host = &registry.host;
    let [(private, _), (public, _)] = ["app", "public/app"].map(|it| push_text(&registry, it, ""));
    let mut project = Project::new(&baking(&[&public]));
    project.refuse("lock", &["the server is not trusted", "`ca`"]);
    project.write("config.toml", format!("ca = {:?}", registry.authority()));
    project.build();
    project.set_recipe(&baking(&[&private]));
    project.refuse("lock", &["without a login", &format!("docker login {host}")]);

    let reply = json!({ "Username": USER, "Secret": PASSWORD });
    project.write("bin/docker-credential-good", format!("#!/bin/sh\nread _\necho '{reply}'"));
    project
        .write("bin/docker-credential-bad", format!("#!/bin/sh\nread _\necho '{reply}'; exit 1"));
    project.shell("chmod +x bin/*");
    project.set_variable("PATH", project.path("bin").display());
    let entry = |entry| json!({ "auths": { format!("https://{host}"): entry } });
    for (file, config) in [
        ("docker/config.json", entry(json!({ "auth": encoded_login() }))),
        ("docker/config.json", entry(json!({ "identitytoken": REFRESH_TOKEN }))),
        ("docker/config.json", json!({ "credHelpers": { host: "good" }, "credsStore": "bad" })),
        ("docker/config.json", json!({ "credsStore": "good" })),
        ("config/containers/auth.json", entry(json!({ "auth": encoded_login() }))),
    ] {
        project.write(file, config.to_string());
        project.run("lock --update");
        project.shell(&format!("rm {file}"));
    }

    project.write("docker/config.json", entry(json!({ "auth": "YTpi" })).to_string());
    project.refuse("lock --update", &["with your login", "401 Unauthorized"]);
    project.write("docker/config.json", r#"{ "credsStore": "bad" }"#);
    project.set_recipe(&baking(&[&public]));
    let said = project.progress("lock --update");
    assert_has(&said, "docker-credential-bad failed");
    assert!(!said.contains(PASSWORD));
}

#[test]
fn a_registry_is_reached_through_a_proxy() {
    let registry = Registry::with_passwords();
    let (_, digest) = push_text(&registry, "app:1", "");
    let mut project = Project::new(&baking(&[&format!("{ALIAS}/app:1")]));
    registry.admit_at(&project, ALIAS);
    project.set_variable("HTTPS_PROXY", format!("http://{}", relay::proxy(&registry.host)));
    project.build();
    assert_has(&project.read("recipe.lock"), &digest);
}

#[test]
fn mirrors_stand_in_for_any_origin_and_leave_no_trace() {
    let registry = Registry::with_passwords();
    let (_, digest) = push_text(&registry, "hub/library/app:1", "");
    let site = Server::new(|request| match &*request.path {
        "/good/tool" => Reply::whole("tool"),
        "/good/SUMS" => Reply::whole(sha256("tool")),
        "/stale/tool" => Reply::whole("an older tool"),
        _ => Reply::status(404),
    });
    let mut project = Project::new(&format!(
        "file = [{{ path = '/tool', url = 'https://a.test/v1/tool', checksums = 'https://a.test/v1/SUMS' }}]\n{}",
        baking(&["app:1"])
    ));
    project.keep_to_loopback();
    registry.admit(&project);
    let (host, url) = (&registry.host, site.url.replace("//", &format!("//me:{PASSWORD}@")));
    project.write(
        "config.toml",
        format!(
            "[mirrors]\n'docker.io' = ['{host}/empty', '{host}/hub']
            'https://a.test/v1' = ['{url}/stale', '{url}/good']"
        ),
    );
    let said = project.progress("build");
    assert_has(&said, "/stale/tool: it has the wrong hash");
    assert!(!said.contains(PASSWORD));
    assert!(site.requests().iter().all(|it| it.headers.contains_key("authorization")));
    assert_eq!(project.image_file("/tool"), "tool");
    let lock = project.read("recipe.lock");
    for part in ["docker.io/library/app:1", &digest, "https://a.test/"] {
        assert_has(&lock, part);
    }
    assert_eq!(project.shell("grep -rlF 127.0.0.1 recipe.lock out || true"), "");

    project.write("config.toml", "[mirrors]\n'https://a.test' = 'mirror.test'");
    project.refuse("build", &["start with https://", "config.toml:1:"]);
}
