//! The built-in add-ons, whose programs cannot run here, before a real API server.

use kimg_tests::assert_has;
use kimg_tests::node::Node;
use kimg_tests::project::Project;
use kimg_tests::server::Server;
use serde_json::Value;

const SETTINGS: &str = "name = 'east'\ncontrol_plane = ['192.0.2.1']
    [addons]
    calico-reflectors = { enabled = true, with.groups = ['a'] }
    submariner-broker.enabled = true
    submariner.with.broker = '192.0.2.9:6443'";

/// A copy with nothing to pull and nothing to wait for.
fn objects_only(name: &str) -> String {
    let text =
        std::fs::read_to_string(kimg_tests::workspace().join(format!("recipes/{name}.toml")));
    let mut recipe: toml::Table = text.unwrap().parse().unwrap();
    recipe.retain(|key, _| key != "file" && key != "image");
    recipe["vars"].as_table_mut().unwrap().retain(|key, _| !key.contains("provider"));
    for addon in recipe["addon"].as_array_mut().unwrap() {
        let addon = addon.as_table_mut().unwrap();
        addon.retain(|key, _| key != "after" && key != "network");
        addon.insert("unbaked".into(), vec!["*"].into());
    }
    recipe.to_string()
}

#[test]
#[ignore = "needs upstream's manifests: a folder that KIMG_TEST_UPSTREAM names"]
fn the_upstream_recipes_pass_strict_validation() {
    let upstream = std::env::var("KIMG_TEST_UPSTREAM").expect("KIMG_TEST_UPSTREAM is set");
    let names = [
        "local-storage",
        "aws-controller",
        "gce-controller",
        "calico",
        "cockroachdb",
        "submariner",
        "ocm-hub",
    ];
    let mut project = Project::with_shared_store(&format!(
        "extends = ['kimg:lab', {}]\nvars.arch = 'amd64'
        addon = [{{ name = 'published', manifest = '{upstream}/crds' }}]
        image = [{{ name = 'kimg.local/cockroach:1', packages = ['catatonit'] }}]",
        names.map(|name| format!("'{name}.toml'")).join(", ")
    ));
    project.shell(&format!("cp -r {:?} .", kimg_tests::workspace().join("recipes/addons")));
    names.iter().for_each(|name| project.write(&format!("{name}.toml"), objects_only(name)));
    let site = Server::of_folder(upstream.into());
    let hosts =
        ["raw.githubusercontent.com", "submariner-io.github.io", "open-cluster-management.io"];
    let mirrors = hosts.map(|host| format!("'https://{host}' = '{}/{host}'\n", site.url));
    project.write("config.toml", format!("[mirrors]\n{}", mirrors.concat()));
    project.keep_to_loopback();
    project.write("cluster.toml", SETTINGS);
    let cluster = Node::of_project(&project, &["--cluster=cluster.toml"]);

    // Control planes apply strictly, and an add-on waits for its pods only once all of it is in.
    let addons = cluster.eventually(|| {
        let status = cluster.operator("status --json").output().unwrap().stdout;
        let addons = serde_json::from_slice::<Value>(&status).unwrap()[0]["addons"].take();
        let text = format!("{addons:#}");
        let is_in =
            addons.is_object() && !text.contains("\"failed\"") && !text.contains("its kind");
        is_in.then_some(addons).ok_or(text)
    });
    println!("{addons:#}");
    assert_eq!(addons.as_object().unwrap().len(), 14, "{addons:#}");
    let kinds = "bgppeers,serviceexports,managedclusters,submariners,klusterlets,clustermanagers,storageclasses";
    assert!(
        kinds.split(',').all(|kind| !cluster.ask(&format!("get {kind} -A -o name")).is_empty())
    );

    let certificate = |secret: &str, file: &str| {
        let get = format!("-n cockroachdb get secret {secret} -o json");
        let data = serde_json::from_str::<Value>(&cluster.ask(&get)).unwrap()["data"].take();
        project.shell(&format!(
            "echo {} | base64 -d >ca; echo {} | base64 -d >it; openssl verify -CAfile ca -purpose sslclient it; openssl x509 -text -in it",
            data["ca.crt"], data[file]
        ))
    };
    // CockroachDB wants these subjects, and a node's certificate to serve for both ends.
    let node = certificate("cockroachdb-node", "node.crt");
    for part in [
        "node\n",
        "Server Authentication",
        "DNS:localhost",
        "IP Address:127.0.0.1",
        "east.cockroachdb.cockroachdb.svc.clusterset.local",
    ] {
        assert_has(&node, part);
    }
    assert_has(
        &certificate("cockroachdb-root", "client.root.crt").replace(' ', ""),
        "Subject:CN=root\n",
    );
}
