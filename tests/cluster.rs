//! `kimg cluster`, as an operator and a colleague use it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use kimg_tests::{assert_has, attempt, kimg, kimg_path, shell, succeed};
use tempfile::TempDir;

const USER_DATA: &str = "user-data cluster.toml --role control-plane";

struct Checkout(TempDir);

impl Checkout {
    fn new() -> Self {
        let checkout = Self(tempfile::tempdir().unwrap());
        let file = "name = 'prod'\ncontrol_plane = ['192.0.2.1']\n";
        fs::write(checkout.path("cluster.toml"), file).unwrap();
        checkout
    }

    fn initialised() -> Self {
        let checkout = Self::new();
        succeed(&mut checkout.cluster("init cluster.toml"));
        checkout
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn cluster(&self, words: &str) -> Command {
        let mut command = kimg();
        command.current_dir(&self.0).arg("cluster").args(words.split(' '));
        command
    }

    fn shell(&self, script: &str) -> String {
        shell(self.0.path(), script)
    }
}

#[test]
fn git_sees_the_fingerprint_and_not_the_secrets() {
    let checkout = Checkout::new();
    fs::write(checkout.path(".gitignore"), "/out").unwrap();
    succeed(&mut checkout.cluster("init cluster.toml"));
    for (file, words) in [("user-data", USER_DATA), ("kubeconfig", "kubeconfig cluster.toml")] {
        succeed(checkout.cluster(words).stdout(fs::File::create(checkout.path(file)).unwrap()));
    }
    succeed(&mut checkout.cluster("credential cluster.toml ci -o ci.credential"));
    let seen = checkout.shell("touch out; git init -q; git ls-files --others --exclude-standard");
    assert_eq!(seen, ".gitignore\ncluster.fingerprint\ncluster.toml");
    let files = "cluster.secrets user-data kubeconfig ci.credential";
    assert_eq!(checkout.shell(&format!("stat -c %a {files} | uniq")), "600");
}

#[test]
fn a_second_cluster_never_gets_the_firsts_keys() {
    let checkout = Checkout::initialised();
    for file in ["cluster.prod", "cluster.dev"] {
        checkout.shell(&format!("cp cluster.toml {file}"));
        let mut init = checkout.cluster(&format!("init {file}"));
        succeed(init.env("KIMG_SECRETS_COMMAND", "cat cluster.secrets"));
    }
    assert_eq!(checkout.shell("sort -u *.fingerprint | wc -l"), "3");
}

#[test]
fn check_hides_a_cloud_configs_secrets_and_names_its_typos() {
    let checkout = Checkout::new();
    let config = "pools.a.cloud_config = '{ runcmd: [hunter2], ssh_authorised_keys: [] }'";
    fs::write(checkout.path("cluster.toml"), checkout.read("cluster.toml") + config).unwrap();
    let said = checkout.shell(&format!("{:?} check cluster.toml --json 2>&1", kimg_path()));
    assert_has(&said, "`ssh_authorised_keys` has no effect");
    assert!(!said.contains("hunter2"));
}

#[test]
fn init_never_makes_a_second_ca() {
    let checkout = Checkout::initialised();
    let files = || (checkout.read("cluster.secrets"), checkout.read("cluster.fingerprint"));
    let before = files();
    succeed(&mut checkout.cluster("init cluster.toml"));
    fs::remove_file(checkout.path("cluster.fingerprint")).unwrap();
    succeed(&mut checkout.cluster("init cluster.toml"));
    assert_eq!(files(), before);

    fs::remove_file(checkout.path("cluster.secrets")).unwrap();
    let said = attempt(&mut checkout.cluster("init cluster.toml")).unwrap_err();
    assert_has(&said, "this cluster has secrets, but cluster.secrets is not here");
    assert!(!checkout.path("cluster.secrets").exists());
}

#[test]
fn user_data_is_the_same_from_a_file_a_variable_or_a_command() {
    let checkout = Checkout::initialised();
    let user_data = succeed(&mut checkout.cluster(USER_DATA));
    assert!(user_data.starts_with("#cloud-config\nkimg:\n") && user_data.len() < 16 << 10);

    let secrets = checkout.read("cluster.secrets");
    fs::remove_file(checkout.path("cluster.secrets")).unwrap();
    fs::write(checkout.path("vault"), format!("\u{feff}{}", secrets.replace('\n', "\r\n")))
        .unwrap();
    for (variable, value) in [("KIMG_SECRETS", &*secrets), ("KIMG_SECRETS_COMMAND", "cat vault")] {
        assert_eq!(succeed(checkout.cluster(USER_DATA).env(variable, value)), user_data);
    }
}

#[test]
fn wrong_secrets_are_refused_and_never_shown() {
    let checkout = Checkout::initialised();
    let secrets = checkout.read("cluster.secrets");
    for (wrong, cause) in [
        (Checkout::initialised().read("cluster.secrets"), "another cluster's secrets"),
        (secrets.replace("\"version\": 1", "\"version\": 2"), "needs a newer kimg"),
        (secrets.replace("END PRIVATE", "END"), "not a private key at line"),
        (secrets.replace("\"secrets\": {", "\"secrets\": \"MIGHAgEA\", \"a\": {"), "at line 4"),
    ] {
        let output = checkout.cluster(USER_DATA).env("KIMG_SECRETS", wrong).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert_has(&said, cause);
        assert!(!output.status.success() && output.stdout.is_empty() && !said.contains("MIGH"));
    }
}

#[test]
fn openssl_accepts_an_administrators_certificate() {
    let checkout = Checkout::initialised();
    let options = "kubeconfig cluster.toml --user ada --days 2 --server 127.0.0.1:7443";
    let kubeconfig = succeed(&mut checkout.cluster(options));
    assert_has(&kubeconfig, "server: https://127.0.0.1:7443");
    fs::write(checkout.path("kubeconfig"), kubeconfig).unwrap();
    let said = checkout.shell(
        r#"sed -n 's/.*certificate-authority-data: //p' kubeconfig | base64 -d >ca
        sed -n 's/.*client-certificate-data: //p' kubeconfig | base64 -d >client
        openssl verify -x509_strict -purpose sslclient -CAfile ca client
        openssl x509 -in client -noout -text | grep "CURVE: P-256"
        openssl x509 -in client -noout -subject -nameopt compat -checkend 86400
        if openssl x509 -in client -noout -checkend 180000; then false; fi
        openssl x509 -in ca -outform der | sha256sum"#,
    );
    assert_has(&said, "O=kimg:admins/CN=ada");
    assert_has(&said, checkout.read("cluster.fingerprint").trim().trim_start_matches("sha256:"));
}
