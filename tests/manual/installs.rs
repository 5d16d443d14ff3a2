//! Both ways to install kimg. These tests need root.

use kimg_tests::node::turn;
use kimg_tests::project::Project;
use kimg_tests::{assert_has, shell, target_folder, workspace};

#[test]
#[ignore = "compiles kimg again"]
fn a_package_and_cargo_install_work_without_the_checkout_and_build_the_same_bytes() {
    let (home, checkout, _turn) = (Project::new(""), workspace(), turn());
    let package = shell(checkout, "scripts/package");
    // What is committed may not be what was just compiled.
    let copy = tempfile::tempdir().unwrap();
    shell(checkout, &format!("git ls-files -z | xargs -0 cp --parents -t {:?}", copy.path()));
    shell(
        copy.path(),
        "git init -q; git add .; git -c user.name=a -c user.email=a@example.org commit -qm a",
    );
    let (url, store) =
        (format!("file://{}", copy.path().display()), target_folder().join("test-store"));
    home.shell(&format!(
        "cargo install --quiet --locked --root cargo --git {url} kimg
        mkdir package store; tar -C package -xf {package:?}"
    ));
    drop(copy);

    home.write("use", format!(
        r#"mount --bind {store:?} store; mount -t tmpfs hidden {checkout:?}
        export KIMG_STORE=$PWD/store KIMG_CONFIG=/dev/null
        for install in package cargo; do
            kimg=$PWD/$install/bin/kimg
            "$kimg" init $install/work --from lab; cp package/work/recipe.lock cargo/work 2> /dev/null || true
            (cd $install/work; "$kimg" build recipe.toml --format raw,oci,rootfs; "$kimg" verify)
            "$kimg" run $install/work/recipe.toml --container -- kubectl get nodes
        done"#
    ));
    let said = home.shell("cp $(which micromamba) .; PATH=$PWD:$PATH unshare --mount bash -e use");
    assert_eq!(said.matches(" Ready ").count(), 2, "{said}");
    assert_eq!(home.sums("package/work/out"), home.sums("cargo/work/out"));

    let complete = "source package/share/bash-completion/completions/kimg; complete -p kimg";
    assert_has(&home.shell(complete), "_kimg");
    assert_has(&home.read("package/share/man/man1/kimg-cluster-upgrade.1"), "rollback");
}
