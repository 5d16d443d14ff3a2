//! Slots, under a real boot loader.

use kimg_tests::node::Node;
use kimg_tests::project::Project;
use kimg_tests::{assert_has, attempt};

use crate::images::{USER_DATA, assert_runs, recipe, upgrade_to};
use crate::{keep, secret};

/// Resets the machine, once, while the spare slot is being written.
const POWER_CUT: &str = r#"
runcmd:
  - [systemd-run, sh, -c, 'until [ $(awk "{ print \$7 }" /sys/block/vda/vda3/stat) -gt 40000 ]; do sleep 0.2; done; echo b >/proc/sysrq-trigger']
"#;

#[test]
#[ignore = "boots a virtual machine, many times"]
fn slots_switch_through_a_power_cut_and_an_image_that_does_not_boot() {
    let project = Project::with_shared_store(&recipe("old", ""));
    project.write("user-data", [USER_DATA, POWER_CUT].concat());
    let user_data = format!("--user-data={}", project.path("user-data").display());
    let node = Node::machine(project.path("recipe.toml"), &[&user_data, "--accel=tcg"]);
    let upgrade =
        |recipe: &str, options: &str| attempt(&mut upgrade_to(&node, &project, recipe, options));
    keep(&node, "data");
    assert_runs(&node, "cp1", "old");

    let mut cut_off = upgrade_to(&node, &project, &recipe("new", ""), "--yes");
    let cut_off = kimg_tests::Running::start(&mut cut_off);
    node.await_in_log("kimg: ready: done", 2);
    drop(cut_off);
    assert_eq!(slot(&node), "a");

    upgrade(&recipe("new", ""), "--yes --boot-timeout 20m").unwrap();
    assert_eq!(slot(&node), "b");
    assert_runs(&node, "cp1", "new");
    node.operate("upgrade --rollback --yes --boot-timeout 20m").unwrap();
    assert_eq!(slot(&node), "a");
    assert_runs(&node, "cp1", "old");

    let unbootable = recipe("old", "kernel.cmdline = 'module_blacklist=dm_verity'");
    assert_went_back(&node, upgrade(&unbootable, "--yes --boot-timeout 20m"), "dm-verity");
}

#[test]
#[ignore = "boots a virtual machine, three times"]
fn an_image_that_never_becomes_ready_is_left_again() {
    let project = Project::with_shared_store(&recipe("old", ""));
    let node = Node::machine(project.path("recipe.toml"), &["--accel=tcg"]);
    keep(&node, "data");
    let unready = recipe("old", "services.mask = ['kubelet.service']");
    let outcome = attempt(&mut upgrade_to(&node, &project, &unready, "--yes --boot-timeout 3m"));
    assert_went_back(&node, outcome, "kimg: etcd: done");
}

fn slot(node: &Node) -> String {
    let status = node.eventually(|| node.operate("status --json"));
    status.split_once(r#""slot": ""#).unwrap().1[..1].to_owned()
}

#[track_caller]
fn assert_went_back(node: &Node, upgrade: Result<String, String>, logged: &str) {
    assert_has(&upgrade.unwrap_err(), "and went back to");
    assert_has(&node.operate("logs cp1 --failed").unwrap(), logged);
    assert_eq!((slot(node), secret(node, "data")), ("a".into(), "plain-data".into()));
}
