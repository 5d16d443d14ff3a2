//! Nothing secret gets into an image or a log, and no command writes over it.

use kimg_tests::project::Project;
use kimg_tests::server::{Reply, Server};
use kimg_tests::{assert_has, attempt};

const FOLDER: &str = "[[file]]\npath = '/srv'\nsource = 'files'";

#[test]
fn a_folder_with_the_clusters_secrets_is_refused() {
    let project = Project::new(FOLDER);
    project.run("init files");
    project.run("cluster init files/cluster.toml");
    project.refuse("build", &["cluster.secrets holds a cluster's secrets", "recipe.toml:3:"]);

    let user_data = project.run("cluster user-data files/cluster.toml --role control-plane");
    let kubeconfig = project.run("cluster kubeconfig files/cluster.toml");
    project.shell("rm files/cluster.secrets");
    ["files/deep/seed", "user-data"].iter().for_each(|file| project.write(file, &user_data));
    project.refuse("build", &["deep/seed holds a cluster's secrets"]);
    project.shell("gzip <files/deep/seed | base64 >files/deep/packed; rm files/deep/seed");
    project.refuse("build", &["deep/packed holds a cluster's secrets"]);
    project.shell("rm files/deep/packed");
    project.shell(
        "mv user-data seed; xorriso -as mkisofs -quiet -o files/seed.iso -V cidata -J -r seed",
    );
    project.refuse("build", &["seed.iso holds a cluster's secrets"]);
    project.shell("rm files/seed.iso");
    project.write("files/admin", kubeconfig);
    project.refuse("build", &["admin holds a cluster's secrets"]);
    assert_eq!(project.shell("grep -rl 'PRIVATE KEY' store out || true"), "");
}

#[test]
fn an_add_on_with_the_clusters_secrets_is_refused() {
    let project = Project::new("addon = [{ name = 'a', manifest = 'a.yaml' }]");
    project.run("init new");
    project.run("cluster init new/cluster.toml");
    let keys = project.shell("base64 -w0 new/cluster.secrets");
    project.write(
        "a.yaml",
        format!(
            "{{ apiVersion: v1, kind: Secret, metadata: {{ name: b }}, data: {{ c: {keys} }} }}"
        ),
    );
    project.refuse("build", &["Secret b holds a cluster's secrets"]);
}

#[test]
fn a_private_file_is_not_made_public_unasked() {
    let project = Project::new(FOLDER);
    project.shell("mkdir files; touch files/.env files/a; chmod 600 files/.env");
    project.refuse("build", &["/srv/.env would be readable by all", "recipe.toml:3:"]);
    project.set_recipe(&format!("remove = ['/srv/.env']\n{FOLDER}"));
    assert!(!project.build().contains_key("/srv/.env"));
    project.set_recipe(&format!("{FOLDER}\nmode = '0640'"));
    assert_eq!(project.build()["/srv/.env"]["mode"], "0640");
}

#[test]
fn no_message_shows_a_urls_token_or_login() {
    let server = Server::new(|_| Reply::status(404));
    let project =
        Project::new(&format!("[[file]]\npath = '/a'\nurl = '{}/a?token=hunter2'", server.url));
    let refusal = || attempt(&mut project.kimg("build")).unwrap_err();
    let of_download = refusal();
    project.write("config.toml", "debian.miror = 'https://a:hunter2@mirror.example'");
    for (said, rest) in [(of_download, "/a?*****"), (refusal(), "***@mirror.example")] {
        assert_has(&said, rest);
        assert!(!said.contains("hunter2"), "{said}");
    }
}

#[test]
fn a_bundle_replaces_only_a_bundle() {
    let project = Project::new("");
    project.write("taken", "keys");
    project.refuse("bundle -o taken", &["another kind of file"]);
    assert_eq!(project.read("taken"), "keys");
    (0..2).for_each(|_| drop(project.run("bundle -o free")));
}
