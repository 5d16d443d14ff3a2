//! The real apt, against signed archives on loopback that the tests fill.

use kimg_tests::assert_has;
use kimg_tests::project::Project;
use kimg_tests::server::Server;

/// `deb SUITE NAME VERSION [CONTROL LINE] [POSTINST]` adds a package, and `publish` signs all.
const TOOLS: &str = r#"
    export GNUPGHOME=$(mktemp -d); trap 'gpgconf --kill all; rm -rf "$GNUPGHOME"' EXIT
    if [[ -e secret.gpg ]]; then gpg --quiet --import secret.gpg; else
        gpg --batch --quiet --passphrase '' --quick-generate-key test ed25519
        gpg --export-secret-keys > secret.gpg; gpg --export --armor > key.asc
        mkdir -p www/debian/pool/{trixie,trixie-updates,trixie-security,extra}
    fi
    deb() {
        rm -rf package; mkdir -p package/DEBIAN package/usr/share; echo "$3" > "package/usr/share/$2"
        printf 'Package: %s\nVersion: %s\nArchitecture: all\nMaintainer: -\nDescription: -\n%s\n' \
            "$2" "$3" "${4:-}" > package/DEBIAN/control
        [[ -z ${5:-} ]] || install <(printf '#!/bin/sh\n%s\n' "$5") package/DEBIAN/postinst
        dpkg-deb --root-owner-group --build package "www/debian/pool/$1/" > /dev/null
    }
    publish() (
        cd www/debian
        for suite in $(ls pool); do
            index=main/binary-amd64/Packages; mkdir -p "dists/$suite/${index%/*}"
            dpkg-scanpackages --multiversion "pool/$suite" > "dists/$suite/$index" 2> /dev/null
            (
                cd "dists/$suite"
                printf 'Suite: %s\nDate: %s\nArchitectures: amd64\nComponents: main\nSHA256:\n %s %s %s\n' \
                    "$suite" "$(date -Ru)" "$(sha256sum < $index | cut -c-64)" "$(wc -c < $index)" $index |
                    gpg --clearsign > InRelease
            )
        done
    )
"#;

struct Archive {
    project: Project,
    server: Server,
}

impl Archive {
    fn new(packages: &str) -> Self {
        let project = Project::new("");
        let server = Server::of_folder(project.path("www"));
        let (url, key) = (&server.url, project.path("key.asc"));
        project.write(
            "config.toml",
            format!(
                "[debian]\nmirror = '{url}/debian'\nsecurity_mirror = '{url}/debian'
                snapshots = '{url}/snapshots'\nkeyring = {key:?}"
            ),
        );
        let archive = Self { project, server };
        archive.publish(packages);
        archive
    }

    fn publish(&self, changes: &str) {
        self.project.shell(&format!("{TOOLS}\n{changes}\npublish"));
    }

    /// Builds, and gives the version of each package in `names`.
    fn versions(&self, debian: &str, names: &[&str]) -> Vec<String> {
        self.project.set_recipe(&format!("[debian]\n{debian}"));
        self.project.build();
        names.iter().map(|name| self.project.image_file(&format!("/usr/share/{name}"))).collect()
    }
}

#[test]
fn security_updates_pins_and_extra_repositories_choose_the_versions() {
    let archive = Archive::new(
        "deb trixie aa 1 'Depends: bb'; deb trixie bb 1; deb trixie-security aa 2 'Depends: bb'
        deb trixie-updates bb 2; deb extra cc 1:1+x",
    );
    assert_eq!(archive.versions("packages = ['aa']", &["aa", "bb"]), ["2", "2"]);
    assert_eq!(archive.versions("packages = ['aa', 'bb=1*']", &["aa", "bb"]), ["2", "1"]);
    let plain = "packages = ['aa']\nsecurity = false\nupdates = false";
    assert_eq!(archive.versions(plain, &["aa", "bb"]), ["1", "1"]);
    archive.versions("packages = ['aa']\nomit = ['bb']", &["aa"]);
    assert!(!archive.project.read("recipe.lock").contains("\"bb\""));

    let Archive { project, server } = &archive;
    project.set_recipe("[debian]\npackages = [\n'aa',\n'cc',\n]");
    project.refuse("build", &["Unable to locate package cc", "recipe.toml:6:"]);
    let extra = |key| {
        let url = &server.url;
        format!(
            "packages = ['cc']\nrepository = [{{ url = '{url}/debian', suite = 'extra', key = '{key}' }}]"
        )
    };
    assert_eq!(archive.versions(&extra("key.asc"), &["cc"]), ["1:1+x"]);
    assert!(!project.read("recipe.lock").contains(&server.url));
    project.set_recipe(&format!(
        "[debian]\n{}",
        extra("/usr/share/keyrings/debian-archive-keyring.gpg")
    ));
    project.refuse("build", &["is not signed"]);
}

#[test]
fn pins_stay_until_updated_and_snapshots_serve_what_the_mirror_dropped() {
    let archive = Archive::new("deb trixie aa 1; deb trixie bb 1; deb trixie cc 1");
    let project = &archive.project;
    archive.versions("packages = ['aa', 'bb']", &[]);
    archive.publish("deb trixie aa 2; deb trixie bb 2");
    let all = "packages = ['aa', 'bb', 'cc']";
    assert_eq!(archive.versions(all, &["aa", "bb"]), ["1", "1"]);
    assert_has(&project.progress("lock --update aa"), "~ debian aa  1 (");
    assert_eq!(archive.versions(all, &["aa", "bb"]), ["2", "1"]);
    let requests = archive.server.requests();
    assert_eq!(requests.iter().filter(|request| request.path.ends_with(".deb")).count(), 4);

    archive.publish("cp -r www/debian then; rm -r www/debian/pool/trixie/bb_1* store");
    project.refuse("fetch", &["bb 1 is no longer on the mirror", "kimg lock --update"]);
    project.shell(
        "moment=$(grep ^snapshot recipe.lock | cut -d'\"' -f2)
        for it in debian debian-security; do mkdir -p www/snapshots/$it; cp -r then www/snapshots/$it/$moment; done",
    );
    assert_eq!(archive.versions(all, &["aa", "bb"]), ["2", "1"]);
}

#[test]
fn an_unknown_script_stops_the_build_until_it_is_waived_described_or_run() {
    let archive = Archive::new(r#"deb trixie aa 1 '' 'echo "$1" > /flag'"#);
    let project = &archive.project;
    project.set_recipe("debian.packages = ['aa']");
    project
        .refuse("build", &["aa postinst, line 2: echo", "[debian.scripts]\n  \"aa\" = \"skip\""]);

    project.set_recipe("debian.packages = ['aa']\ndebian.scripts.aa = 'skip'");
    assert!(!project.build().contains_key("/flag"));
    project.set_recipe(
        "debian.packages = ['aa']\ndebian.scripts.aa = { users = 'u aa 77', files = 'f /flag - aa' }",
    );
    assert_eq!(project.build()["/flag"]["uid"], 77);

    let shell = Project::with_shared_store("debian.packages = ['busybox-static']");
    shell.build();
    shell.shell(&format!("tar -xOf out/t.rootfs.tar usr/bin/busybox > {:?}", project.path("sh")));
    project.set_recipe(
        "debian.packages = ['aa']\ndebian.scripts.aa = 'run'\nfile = [{ path = '/bin/sh', source = 'sh' }]",
    );
    project.build();
    assert_eq!(project.image_file("/flag"), "configure");
}
