//! Baked container images, with skopeo as their maker and judge.

use kimg_tests::assert_has;
use kimg_tests::project::Project;
use kimg_tests::registry::Registry;
use serde_json::Value;

pub fn inspect(project: &Project, options: &str, name: &str) -> Value {
    let inspect = format!(
        "rm -rf root; mkdir root; tar -C root -xf out/t.rootfs.tar; cd root/usr/lib/kimg
        skopeo --insecure-policy copy --quiet oci:images:{name} dir:copy
        skopeo inspect {options} dir:copy"
    );
    serde_json::from_str(&project.shell(&inspect)).unwrap()
}

#[test]
fn images_are_assembled_or_taken_from_archives() {
    let project = Project::new(
        "[[image]]\nname = 'app:1'\nentrypoint = ['/app', '${HOME}']\nenv = { MODE = 'on' }
        files = [{ path = '/app', text = '', mode = '0755' }]",
    );
    project.build();
    let name = "docker.io/library/app:1";
    let config = inspect(&project, "--config", name);
    assert_eq!(config["config"]["Entrypoint"][1], "${HOME}");
    assert_has(&config["config"]["Env"].to_string(), "MODE=on");

    project.shell(&format!(
        "copy() {{ skopeo --insecure-policy copy --quiet oci:root/usr/lib/kimg/images:{name} $1; }}
        copy oci-archive:oci.tar; copy docker-archive:docker.tar:app:1; gzip docker.tar"
    ));
    project.set_recipe(
        "[[image]]\nname = 'a.test/oci:1'\narchive = 'oci.tar'
        [[image]]\nname = 'a.test/same:1'\narchive = 'oci.tar'
        [[image]]\nname = 'a.test/docker:1'\narchive = 'docker.tar.gz'",
    );
    let blobs = project.build().into_keys().filter(|path| path.contains("/sha256/")).count();
    assert!(blobs <= 6, "{blobs} blobs, though two images are one");
    for name in ["a.test/oci:1", "a.test/same:1", "a.test/docker:1"] {
        assert_eq!(inspect(&project, "--config", name)["rootfs"], config["rootfs"]);
    }
    let digest = project.shell("skopeo inspect --format '{{.Digest}}' oci-archive:oci.tar");
    assert_eq!(inspect(&project, "", "a.test/oci:1")["Digest"], digest);

    project.set_recipe("arch = 'arm64'\n[[image]]\nname = 'app'\narchive = 'docker.tar.gz'");
    project.refuse("build", &["the image is for linux/amd64, and the recipe for linux/arm64"]);
    project
        .shell("mkdir x; tar -C x -xf oci.tar; echo | tee -a x/blobs/*/*; tar -C x -cf oci.tar .");
    project.set_recipe("[[image]]\nname = 'app'\narchive = 'oci.tar'");
    project.refuse("build", &["is damaged", "recipe.toml:3:"]);
}

#[test]
fn a_node_has_one_sandbox_image_and_keeps_what_its_base_had() {
    let image =
        |name| format!("[[image]]\nname = '{name}'\nfiles = [{{ path = '/{name}', text = '' }}]\n");
    let project = Project::new(&["a.test/pause:1", "b.test/pause:1"].map(image).concat());
    project.refuse("build", &["a.test/pause:1 is called `pause` too"]);

    let registry = Registry::with_passwords();
    registry.admit(&project);
    let authorities = |path, text| format!("[[file]]\npath = '{path}'\ntext = '{text}'\n");
    let public = authorities("/etc/ssl/certs/ca-certificates.crt", "public");
    project.set_recipe(&(["a.test/pause:1", "a.test/app:1"].map(image).concat() + &public));
    project.run(&format!("push {}/node:1", registry.host));
    let own = authorities("/usr/local/share/ca-certificates/own.crt", "own");
    project.set_recipe(&format!(
        "base = '{}/node:1'\n{}{own}",
        registry.host,
        image("b.test/pause:1")
    ));
    project.build();
    let index = project.image_file("/usr/lib/kimg/images/index.json");
    let is_baked = |name| index.contains(name);
    assert_eq!(
        ["a.test/app:1", "a.test/pause:1", "b.test/pause:1"].map(is_baked),
        [true, false, true]
    );
    assert_eq!(project.image_file("/etc/ssl/certs/ca-certificates.crt"), "public\nown");
}
