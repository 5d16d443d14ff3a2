//! Sending images and downloads to a real registry.

use kimg_tests::assert_has;
use kimg_tests::project::Project;
use kimg_tests::registry::Registry;
use kimg_tests::server::{Reply, Server};
use serde_json::Value;

use crate::registries::{baking, push_text};
use crate::{noise, sha256};

fn push(project: &Project, command: &str) -> Value {
    serde_json::from_str(&project.run(&format!("{command} --json"))).unwrap()
}

#[test]
fn a_small_edit_uploads_little_and_another_repository_mounts_the_rest() {
    let registry = Registry::with_tokens();
    let host = &registry.host;
    let project = Project::with_shared_store(
        "debian.packages = ['busybox']\nfile = [{ path = '/srv', source = 'files' }]",
    );
    project.write("files/large", noise(1, 5 << 20));
    project.write("files/edited", "first");
    registry.admit(&project);
    let first = push(&project, &format!("push {host}/node:1"));
    let digest = registry.digest_of("node:1");
    assert_eq!(first["reference"], format!("{host}/node:1@{digest}"));
    assert_eq!(
        project.shell("skopeo inspect --format '{{.Digest}}' oci-archive:out/t.oci.tar"),
        digest
    );
    assert!(first["uploaded"]["bytes"].as_u64() > Some(10 << 20), "{first}");

    project.write("files/edited", "second");
    let before = registry.requests().len();
    let second = push(&project, &format!("push recipe.toml {host}/node:2"));
    assert!(second["uploaded"]["bytes"].as_u64() < Some(50_000), "{second}");
    let uploads = |since| {
        let requests = registry.requests().split_off(since);
        requests.iter().filter(|it| it.starts_with("PUT") && it.contains("/uploads/")).count()
    };
    assert_eq!(uploads(before), 2, "a layer and the config");

    let before = registry.requests().len();
    assert_eq!(push(&project, &format!("push {host}/remembered"))["present"]["blobs"], 0);
    push(&project, &format!("push {host}/told --from {host}/node"));
    assert_eq!(uploads(before), 0);
    registry.shell("skopeo --insecure-policy copy --quiet docker://$registry/told dir:whole");
    assert_eq!(registry.digest_of("remembered"), registry.digest_of("node:2"));

    project.shell("rm docker/config.json");
    project.refuse(&format!("push {host}/public/node"), &["cannot push to", "docker login"]);
}

#[test]
fn a_cache_stands_in_for_every_origin_and_is_not_trusted() {
    let (cache, origin) = (Registry::with_passwords(), Registry::with_passwords());
    let site = Server::new(|_| Reply::whole("tool"));
    let project = Project::new(&format!(
        "file = [{{ path = '/tool', url = '{}/tool' }}]\n{}",
        site.url,
        baking(&[&push_text(&origin, "app:1", "").0])
    ));
    origin.admit(&project);
    project.build();
    let sums = project.sums("out");
    project.refuse("store push", &["there is no cache", "--to"]);

    cache.admit(&project);
    project.write("config.toml", format!("cache = '{}/shared'", cache.host));
    project.run("bundle");
    project.shell("rm -r store");
    let pushed = push(&project, "store push --bundle t.bundle");
    assert_eq!(pushed["uploaded"]["blobs"], 5);
    assert_eq!(push(&project, "store push")["present"]["blobs"], 5);
    let reference = pushed["reference"].as_str().unwrap();
    assert_has(&cache.shell(&format!("crane manifest {reference}")), &sha256("tool"));
    cache.shell("env -u REGISTRY_AUTH_FILE docker-registry garbage-collect config.yml");

    drop(origin);
    assert_eq!((project.clean_sums(), site.requests().len()), (sums.clone(), 1));

    std::fs::write(cache.stored(&sha256("tool")), "evil").unwrap();
    project.shell("rm -r store");
    assert_has(&project.progress("build -o poisoned"), "the cache has wrong bytes for");
    assert_eq!((project.sums("poisoned"), site.requests().len()), (sums, 2));

    project.shell(&format!("rm docker/config.json store/v1/downloads/{}", sha256("tool")));
    assert_has(&project.progress("fetch"), "going on without the cache");
    assert_eq!(site.requests().len(), 3);
}
