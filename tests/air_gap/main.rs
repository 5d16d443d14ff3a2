//! The production recipe, and nodes that run on baked images alone. These tests need root.

mod upstream;

use std::net::TcpListener;
use std::process::Command;

use kimg_tests::node::Node;
use kimg_tests::project::Project;
use kimg_tests::registry::{PASSWORD, USER, encoded_login};
use kimg_tests::{assert_has, attempt, relay, succeed};
use nix::sched::{CloneFlags, unshare};
use upstream::Upstream;

/// Debian 13's are a few patches too old.
const WAIVER: &str = "waive = ['containerd', 'etcd']\n";
/// On the node's loopback.
const MIRROR: &str = "127.0.0.1:5000";
const BRIDGE: [&str; 2] = ["--cluster", "cluster.toml"];
const CLUSTER: &str = "name = 'test'\ncontrol_plane = ['192.0.2.1']\ncni = 'bridge'";

/// A pod, and the image that it must turn out to run.
struct Pod {
    name: &'static str,
    image: String,
    options: String,
}

/// Each has an image of its own, so that none is found only because another was pulled.
fn pods(upstream: &Upstream) -> Vec<Pod> {
    let pod = |name| {
        let repository = format!("docker.io/library/{name}");
        let image = format!("{repository}:1");
        let [index, manifest] = upstream.publish_greeter(&image);
        let named = match name {
            "short" => format!("{name}:1"),
            "index" => format!("{repository}@{}", index.digest()),
            "platform" => format!("{repository}@{}", manifest.digest()),
            "both" => format!("{image}@{}", index.digest()),
            _ => image.clone(),
        };
        let policy = if name == "always" { "Always" } else { "IfNotPresent" };
        Pod { name, image, options: format!("--image={named} --image-pull-policy={policy}") }
    };
    ["tag", "short", "index", "platform", "both", "always"].map(pod).into()
}

#[track_caller]
fn assert_pods_run(node: &Node, pods: &[Pod]) {
    for Pod { name, options, .. } in pods {
        node.kubectl(&format!("run {name} --restart=Never {options}"));
    }
    for Pod { name, image, .. } in pods {
        node.eventually(|| {
            let said = attempt(&mut node.kubectl_command(&format!("logs {name}")))?;
            if said == *image { Ok(()) } else { Err(format!("{name} said {said:?}")) }
        });
    }
    node.kubectl("delete pods --all --force");
}

#[test]
#[ignore = "slow: builds the production image"]
fn the_production_recipe_boots_and_runs_baked_images_by_any_name() {
    boot_and_run_baked_images("trixie", WAIVER);
}

/// Its containerd is of the same major version as the recipe's own, and pulls by other code.
#[test]
#[ignore = "follows Debian unstable"]
fn it_does_so_with_containerd_2() {
    boot_and_run_baked_images("unstable", "");
}

fn boot_and_run_baked_images(suite: &str, waiver: &str) {
    let upstream = Upstream::of_debian(suite);
    let pods = pods(&upstream);
    let entries: String =
        pods.iter().map(|it| format!("[[image]]\nref = '{}'\n", it.image)).collect();
    let mut production = upstream.production(&format!("{waiver}{entries}"));
    production.project.set_variable("MIRROR_PASSWORD", PASSWORD);
    let project = &production.project;
    project.run("build --format raw");
    let requests = upstream.request_counts();
    assert_eq!(requests[0], 20, "ten downloads, each with its checksums");
    assert!(!project.read("recipe.lock").contains("127.0.0.1"));

    let ca = std::fs::read_to_string(upstream.registry.authority()).unwrap();
    let registries = format!(
        "registries.'docker.io'.mirrors = ['http://127.0.0.1:1', 'https://{MIRROR}/v2/docker.io']
        registries.'{MIRROR}' = {{ ca = {ca:?}, username = '{USER}', password_variable = 'MIRROR_PASSWORD' }}"
    );
    project.write("cluster.toml", format!("{CLUSTER}\n{registries}"));
    let node = Node::of_project(project, &BRIDGE);
    assert_has(&node.kubectl("get nodes --no-headers"), " Ready ");
    assert_eq!(node.shell("ip route show default"), "");
    relay::bridge(node.listen(MIRROR), &upstream.registry.host);
    assert_pods_run(&node, &pods);
    node.kubectl("wait -n kube-system --for=condition=Available deployment/coredns --timeout=2m");

    let ctr = "ctr --namespace k8s.io";
    node.shell(&format!("{ctr} images rm --sync $({ctr} images ls --quiet)"));
    assert_eq!(node.shell(&format!("{ctr} images ls --quiet")), "");
    assert_pods_run(&node, &pods);
    assert_eq!(upstream.request_counts(), requests);

    let tokens =
        upstream.registry.tokens.as_ref().unwrap().server.url.trim_start_matches("http://");
    relay::bridge(node.listen(tokens), tokens);
    let image = "docker.io/library/unbaked:1";
    upstream.publish_greeter(image);
    assert_pods_run(
        &node,
        &[Pod { name: "unbaked", image: image.into(), options: format!("--image={image}") }],
    );
    let seen =
        node.log() + &node.shell("journalctl --all -o export; cat /proc/[0-9]*/cmdline || :");
    assert!(!seen.contains(PASSWORD) && !seen.contains(&encoded_login()));
}

#[test]
#[ignore = "builds the production image twice"]
fn the_production_image_is_built_again_from_its_bundle() {
    let upstream = Upstream::of_debian("trixie");
    let production = upstream.production(WAIVER);
    let (outside, inside) = (&production.project, Project::new(""));
    outside.run("build --format raw,oci");
    drop(upstream);
    outside.run("bundle");
    inside
        .shell(&format!("rm recipe.toml; mv {:?} .; chown -R nobody .", outside.path("t.bundle")));
    succeed(&mut inside.as_stranger("build --bundle t.bundle --format raw,oci"));
    assert_eq!(inside.sums("out"), outside.sums("out"));
}

/// Here the nodes can reach the registry's address, in a namespace that has no route out.
#[test]
#[ignore = "boots ten nodes"]
fn ten_nodes_ask_no_registry() {
    const HOST: &str = "192.0.2.1:5000";
    let upstream = Upstream::of_debian("trixie");
    upstream.publish_greeter("docker.io/library/app:1");
    let production =
        upstream.production(&format!("{WAIVER}[[image]]\nref = 'app:1'\nname = '{HOST}/app:1'"));
    let project = &production.project;
    project.run("fetch");
    project.write("cluster.toml", CLUSTER);

    // Only this thread and what it starts move there.
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    succeed(Command::new("sh").args(["-ec", "ip link set lo up; ip address add 192.0.2.1 dev lo"]));
    let registry = TcpListener::bind(HOST).unwrap();
    registry.set_nonblocking(true).unwrap();
    let node =
        Node::of_project(project, &[&BRIDGE[..], &["--workers", "9", "--internet"]].concat());
    let names = node.kubectl("get nodes -o jsonpath={.items[*].metadata.name}");
    assert_eq!(names.split(' ').count(), 10);
    for name in names.split(' ') {
        let place = format!(r#"--overrides={{"spec":{{"nodeName":"{name}"}}}}"#);
        let image = format!("--image={HOST}/app:1 --image-pull-policy=Always");
        node.kubectl(&format!("run {name} --restart=Never {image} {place}"));
    }
    node.kubectl("wait pods --all --for=jsonpath={.status.phase}=Succeeded --timeout=5m");
    assert!(registry.accept().is_err(), "a node has called");

    node.kubectl(&format!("run unbaked --image={HOST}/unbaked:1"));
    node.eventually(|| registry.accept().map_err(|_| "no node calls for what is not baked".into()));
}
