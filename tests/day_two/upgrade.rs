//! Rolling upgrades, in container nodes.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use kimg_tests::node::Node;
use kimg_tests::project::Project;
use kimg_tests::{Running, assert_has, attempt, succeed};
use serde_json::Value;

use crate::images::{USER_DATA, assert_runs, recipe, upgrade_to};
use crate::traffic::{while_serving, while_writing};

/// Starts it, and returns once it has said `line`.
fn until(command: &mut Command, line: &str) -> Running {
    let mut running = Running::start(command.stderr(Stdio::piped()));
    let mut said = String::new();
    let mut reader = BufReader::new(running.0.stderr.as_mut().unwrap());
    while !said.contains(line) {
        assert!(reader.read_line(&mut said).unwrap() > 0, "no {line:?} in:\n{said}");
    }
    running
}

#[test]
fn a_node_takes_an_image_goes_back_from_a_bad_one_and_rolls_back() {
    let project = Project::with_shared_store(&recipe("old", ""));
    let cluster = Node::configured(project.path("recipe.toml"), "", USER_DATA, "--workers 0");
    cluster.shell("echo changed >/etc/issue");
    assert_runs(&cluster, "cp1", "old");
    let upgrade =
        |recipe: &str, options: &str| attempt(&mut upgrade_to(&cluster, &project, recipe, options));

    upgrade(&recipe("new", ""), "--dry-run").unwrap();
    assert_eq!(cluster.folder_of("cp1/state/slot-a").metadata().unwrap().len(), 0);
    upgrade(&recipe("new", ""), "--yes").unwrap();
    assert_runs(&cluster, "cp1", "new");
    assert_has(&cluster.shell("ctr -n k8s.io images list -q"), "kimg.local/tagged:old");
    assert_has(&cluster.operate("status").unwrap(), "a local /etc/issue hides the image's");

    cluster.operate("upgrade --rollback --yes").unwrap();
    assert_has(&cluster.operate("upgrade --rollback --yes --json").unwrap(), "\"turns\": []");
    assert_runs(&cluster, "cp1", "old");

    let bad = recipe("new", "services.mask = ['kubelet.service']");
    assert_has(
        &upgrade(&bad, "--yes --boot-timeout 12s").unwrap_err(),
        "cp1 did not become healthy",
    );
    assert_has(&cluster.operate("logs cp1 --failed").unwrap(), "kubelet.service is masked");
    assert_has(&upgrade(&bad, "--yes").unwrap_err(), "has failed on cp1 before");

    project.shell(
        "chmod u+w out/t.update; printf x | dd of=out/t.update bs=1 seek=9999999 conv=notrunc",
    );
    let said = attempt(cluster.operator("upgrade --yes --image").arg(project.path("out/t.update")));
    assert_has(&said.unwrap_err(), "it is damaged");
}

#[test]
#[ignore = "slow: upgrades five nodes"]
fn five_nodes_go_up_a_minor_version_through_interruptions() {
    let project = Project::with_shared_store("extends = ['kimg:lab']\nvars.kubernetes = '1.33.4'");
    let cluster =
        Node::configured(project.path("recipe.toml"), "", "", "--control-planes 3 --workers 2");
    let new = "extends = ['kimg:lab']\nvars.kubernetes = '1.34.3'";
    let early = attempt(&mut upgrade_to(&cluster, &project, new, "--yes --pool worker"));
    assert_has(&early.unwrap_err(), "upgrade the control planes first");
    let mut upgrade = upgrade_to(&cluster, &project, new, "--yes");
    cluster.kubectl("cordon cp3");

    while_writing(&cluster, || {
        while_serving(&cluster, 5, || {
            for stage in ["took the backup", ": staged", "cp1: draining", "cp2: rebooting"] {
                drop(until(&mut upgrade, stage));
            }
            let running = until(&mut upgrade, "cp3: draining");
            assert_has(&cluster.operate("defragment --yes").unwrap_err(), "locked for `upgrade`");
            drop(running);
            drop(until(&mut upgrade, "w1: rebooting"));
            cluster.shell_on("w2", "systemctl stop kimg-firstboot");
            assert_has(&attempt(upgrade.stderr(Stdio::piped())).unwrap_err(), "held back: w2");
            cluster.shell_on("w2", "systemctl start kimg-firstboot");
            cluster.await_health(3, 2);
            succeed(&mut upgrade);
        })
    });
    let nodes: Value = serde_json::from_str(&cluster.ask("get nodes -o json")).unwrap();
    for node in nodes["items"].as_array().unwrap() {
        assert_has(node["status"]["nodeInfo"]["kubeletVersion"].as_str().unwrap(), "1.34.3");
        assert_eq!(node["spec"]["unschedulable"] == true, node["metadata"]["name"] == "cp3");
    }
    assert_eq!(cluster.operate("status").unwrap().matches(" 1.34.3 ").count(), 5);

    cluster.kubectl(r#"patch pdb web -p {"spec":{"minAvailable":2}}"#);
    let node = cluster.ask("get pods -l app=web -o jsonpath={.items[0].spec.nodeName}");
    let said =
        cluster.operate(&format!("reboot --yes --drain-timeout 3s --node {node}")).unwrap_err();
    assert_has(&said, "for a disruption budget to let default/web");
    cluster.kubectl("delete pdb web");
    assert_has(&cluster.operate("reboot --yes --json --node w1").unwrap(), "\"node\": \"w1\"");
}
