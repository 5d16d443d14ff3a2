//! From a chart to its pods.

use kimg_tests::node::Node;
use kimg_tests::project::Project;
use kimg_tests::registry::Registry;
use kimg_tests::server::Server;
use kimg_tests::{assert_has, succeed};

use crate::await_output;

const HELM: &str = "helm = { conda = 'kubernetes-helm=3.*' }";
const DEFINITION: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: { name: widgets.example.org }
spec:
  group: example.org
  scope: Namespaced
  names: { kind: Widget, plural: widgets }
  versions:
    - name: v1
      served: true
      storage: true
      schema: { openAPIV3Schema: { type: object, properties: { size: { type: integer } } } }
";
const OBJECTS: &str = "
apiVersion: example.org/v1
kind: Widget
metadata: { name: one }
size: ${kimg.size}
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: shop }
spec:
  selector: { matchLabels: { app: shop } }
  template:
    metadata: { labels: { app: shop } }
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: shop
          image: {{ .Values.image }}
          command: [/busybox, sh, -c, 'echo {{ .Values.word }}; exec /busybox sleep 999']
";
const DROPPED_LATER: &str = "
{ apiVersion: v1, kind: ConfigMap, metadata: { name: old } }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: old }
spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 1Gi } } }
";

fn write_chart(project: &Project, template: &str) {
    project.write("shop/Chart.yaml", "{ apiVersion: v2, name: shop, version: 1.0.0 }");
    project.write("shop/templates/all.yaml", template);
}

#[test]
#[ignore = "slow: builds two images and upgrades a node"]
fn a_chart_runs_offline_and_an_upgrade_updates_and_prunes_it() {
    let (registry, project) = (
        Registry::with_passwords(),
        Project::with_shared_store("debian.packages = ['busybox-static']"),
    );
    registry.admit(&project);
    project.run("build");
    project.shell(&format!(
        "{}tar xf out/t.*tar --wildcards '*bin/busybox'; tar cf layer -C usr/bin busybox
        crane mutate --set-platform linux/amd64 $(crane append -f layer -t $registry/shop:0) -t $registry/shop:1",
        registry.exports()
    ));
    let recipe = |word: &str| {
        format!(
            "extends = ['kimg:lab']
            [[addon]]\nname = 'shop'\nchart = 'shop'\nnamespace = 'shop'
            values = {{ image = '{}/shop:1', word = '{word}-${{kimg.cluster}}' }}
            parameters.size = {{ type = 'integer', default = 3 }}
            [[addon]]\nname = 'broken'\nmanifest = 'broken.yaml'\nenabled = false",
            registry.host
        )
    };
    write_chart(&project, OBJECTS);
    project.write("shop/crds/widget.yaml", DEFINITION);
    project.write("shop/templates/old.yaml", DROPPED_LATER);
    project.write(
        "broken.yaml",
        "{ apiVersion: v1, kind: ConfigMap, metadata: { name: a }, dta: {} }",
    );
    project.set_recipe(&recipe("old"));
    project.write(
        "cluster.toml",
        "name = 'c'\ncontrol_plane = ['192.0.2.1']\naddons.broken.enabled = true",
    );
    let cluster = Node::of_project(&project, &["--cluster=cluster.toml"]);
    await_output(&cluster, "-n shop logs deployment/shop", "old-c");
    assert_eq!(cluster.ask("-n shop get widget one -o jsonpath={.size}"), "3");
    let status = cluster.operate("status").unwrap_err();
    assert_has(&status, "the add-on broken has failed");
    assert_has(
        &String::from_utf8_lossy(&cluster.operator("status").output().unwrap().stdout),
        ".dta",
    );

    project.shell("rm -r shop/templates/old.yaml");
    project.set_recipe(&recipe("new"));
    project.run("build --format update");
    succeed(cluster.operator("upgrade --yes --image").arg(project.path("out/t.update")));
    let left = cluster.ask("-n shop get configmap,pvc -o name");
    assert_eq!(left, "configmap/kube-root-ca.crt\npersistentvolumeclaim/old");
    await_output(&cluster, "-n shop logs deployment/shop", "new-c");
}

#[test]
fn a_chart_gives_the_same_objects_from_every_source_and_from_a_bundle() {
    let (registry, project) = (Registry::with_passwords(), Project::new(""));
    registry.admit(&project);
    write_chart(
        &project,
        "{ apiVersion: v1, kind: ConfigMap, metadata: { name: {{ .Values.name }} } }",
    );
    project.write("index.yaml", "entries: { shop: [{ version: 1.0.0, urls: [shop.tgz] }] }");
    project.shell(&format!(
        r#"{}tar czf shop.tgz shop; crane append -f shop.tgz -t $registry/shop:0
        crane manifest $registry/shop:0 | sed 's,"[^"]*tar.gzip","application/vnd.cncf.helm.chart.content.v1.tar+gzip",' |
            crane edit manifest $registry/shop:0 -t $registry/shop:1.0.0"#,
        registry.exports()
    ));
    let site = Server::of_folder(project.folder().into());
    let sources = [
        "chart = 'shop'".into(),
        "chart = 'shop.tgz'".into(),
        format!("chart = '{}/shop.tgz'", site.url),
        format!("chart = 'shop'\nversion = '1.0.0'\nrepository = '{}'", site.url),
        format!("chart = 'oci://{}/shop'\nversion = '1.0.0'", registry.host),
    ];
    let entry =
        |(number, source)| format!("[[addon]]\nname = 'a{number}'\nvalues.name = 'it'\n{source}\n");
    project.set_recipe(&format!(
        "{HELM}\n{}",
        sources.iter().enumerate().map(entry).collect::<String>()
    ));
    project.run("build");
    for number in 0..sources.len() {
        let objects = project.image_file(&format!("/usr/lib/kimg/addons/a{number}.objects.json"));
        assert_eq!(objects, r#"[{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"it"}}]"#);
    }
    let sums = project.sums("out");
    project.shell("rm -r store out");
    project.run("build --locked");
    assert_eq!(project.sums("out"), sums);
    project.run("bundle -o t.bundle");
    project.shell("rm -r store out shop recipe.toml recipe.lock");
    project.run("build --bundle t.bundle");
    assert_eq!(project.sums("out"), sums);
}

#[test]
fn what_cannot_work_is_refused_by_name() {
    let project = Project::with_shared_store("");
    let secret = |value| {
        format!(
            "{{ apiVersion: v1, kind: Secret, metadata: {{ name: login }}, stringData: {{ a: '{value}' }} }}"
        )
    };
    for (template, more, cause) in [
        (secret("{{ randAlphaNum 9 }}"), "", "Secret login differs each time"),
        (secret("{{ now | unixEpoch }}"), "", "Secret login differs each time"),
        (secret("${kimg.clustr}"), "", "did you mean `cluster`?"),
        (secret(r#"{{ required "give a" .Values.a }}"#), "", "give a"),
        (secret(""), "after = ['shop']", "makes a cycle"),
        (
            secret(""),
            "patch = [{ kind = 'Secret', name = 'logn', drop = true }]",
            "did you mean `Secret login`?",
        ),
    ] {
        write_chart(&project, &template);
        project.set_recipe(&format!("{HELM}\n[[addon]]\nname = 'shop'\nchart = 'shop'\n{more}"));
        project.refuse("lock", &[cause, "recipe.toml:"]);
    }
}
