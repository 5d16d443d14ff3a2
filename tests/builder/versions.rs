//! Supported versions, which are checked before anything is fetched for them.

use kimg_tests::project::Project;

#[test]
fn the_production_recipe_refuses_versions_that_do_not_go_together() {
    let project = Project::new("");
    for (settings, complaint) in [
        ("vars.kubernetes = '1.32.9'", "kubernetes 1.32.9 is not supported"),
        ("vars.kubernetes = 'v1.34.3'", "kubernetes v1.34.3 is not supported"),
        ("vars.etcd = '3.5.16'", "waive = [\"etcd\"]"),
        ("vars.containerd = '1.7.24'", "containerd 1.7.24 is not supported with kubernetes 1.34"),
        ("waive = ['ectd']", "did you mean `etcd`?"),
        ("supported = [{ name = 'etcd', versions = ['3.5'] }]", "write a range like"),
        // These pass, and go on to need the network.
        ("vars = { containerd = '1.7.24', kubernetes = '1.33.4' }", "while offline"),
        ("vars.containerd = '1.7.24'\nwaive = ['containerd']", "while offline"),
        ("", "while offline"),
    ] {
        project.set_recipe(&format!("extends = ['kimg:kubernetes']\n{settings}"));
        project.refuse("fetch --offline", &[complaint]);
    }
}

#[test]
fn a_debian_package_is_judged_by_its_locked_version() {
    let recipe = |range| {
        format!(
            "debian.packages = ['busybox-static']\nversions.shell.package = 'busybox-static'
            supported = [{{ name = 'shell', versions = ['{range}'] }}]"
        )
    };
    let project = Project::with_shared_store(&recipe("1.37.*"));
    project.run("lock");
    project.set_recipe(&recipe(">=2"));
    project.refuse("lock", &["shell 1.37.0 is not supported", "`>=2`", "recipe.toml:4:"]);
}
