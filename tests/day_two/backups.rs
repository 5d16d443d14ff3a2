//! Backups on a schedule, to a bucket, and on a disk that fills.

use std::path::PathBuf;
use std::process::Command;

use kimg_tests::node::{BUSYBOX, Node};
use kimg_tests::{assert_has, clouds, shell, succeed};
use serde_json::json;

use crate::{edit, keep, secret};

struct Mounted(PathBuf);

impl Drop for Mounted {
    fn drop(&mut self) {
        succeed(Command::new("umount").arg("--lazy").arg(&self.0));
    }
}

#[test]
#[ignore = "slow: fills a disk"]
fn a_pod_that_fills_the_disk_costs_neither_the_data_nor_the_last_backup() {
    let cluster =
        Node::configured("kimg:lab", "backup = { every = '2s', keep = 1 }", "", "--off cp1");
    shell(
        &cluster.folder_of("cp1"),
        "truncate -s 1200M disk; mkfs.ext4 -q disk; mount -o loop disk state",
    );
    let _disk = Mounted(cluster.folder_of("cp1/state"));
    cluster.switch_on("cp1");
    cluster.await_health(1, 0);
    keep(&cluster, "data");
    cluster.operate("backup").unwrap();

    let container = json!({
        "name": "hog",
        "image": BUSYBOX,
        "command": ["sh", "-c", "while :; do cat /dev/zero >>/host/hog; sleep 0.1; done"],
        "volumeMounts": [{ "name": "host", "mountPath": "/host" }],
    });
    let volumes = json!([{ "name": "host", "hostPath": { "path": "/var/tmp" } }]);
    let spec = json!({ "containers": [container], "volumes": volumes, "restartPolicy": "Never" });
    cluster.create(
        &json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "hog" }, "spec": spec }),
    );
    cluster.eventually(|| match cluster.operate("backup") {
        Err(said) if said.contains("has 0 MiB free") || said.contains("No space") => Ok(()),
        Err(said) | Ok(said) => Err(said),
    });
    assert!(cluster.operate("status").is_err());
    let last = cluster.folder_of("last").display().to_string();
    shell(&cluster.folder_of("cp1/state/var"), &format!("cp lib/kimg/backups/*.backup {last}"));

    cluster.cut_power("cp1");
    shell(&cluster.folder_of("cp1/state/var"), "rm tmp/hog");
    cluster.switch_on("cp1");
    assert_eq!(secret(&cluster, "data"), "plain-data");
    cluster.operate(&format!("restore --yes --snapshot {last}")).unwrap();
    assert_eq!(secret(&cluster, "data"), "plain-data");
}

#[test]
#[ignore = "slow: waits for the schedule"]
fn scheduled_backups_reach_a_bucket_and_only_the_newest_stay_on_the_node() {
    let cluster = Node::configured("kimg:lab", "", "", "--workers 0");
    let _clouds = clouds::start(cluster.enter("--net"));
    let login = "region = 'eu-west-1', access_key_id = 'id', secret_variable = 'SECRET'";
    edit(
        &cluster,
        &format!(
            "backup = {{ every = '2s', keep = 2, s3 = {{ url = '{}/backups', {login} }} }}",
            clouds::URL
        ),
    );
    succeed(cluster.operator("apply --yes").env("SECRET", "secret"));
    let fetch = |path: &str| {
        let mut curl = cluster.enter("--net");
        curl.args(["curl", "-fsS", "--noproxy", "*", &format!("{}/{path}", clouds::URL)]);
        curl
    };
    let names = cluster.eventually(|| {
        Some(succeed(&mut fetch("backups")))
            .filter(|it| it.lines().count() > 3)
            .ok_or("too few".into())
    });
    let kept = cluster.shell("ls /var/lib/kimg/backups | grep -c backup$");
    assert!(["2", "3"].contains(&&*kept), "{kept}");
    assert_has(&cluster.operate("status").unwrap_or_else(|said| said), "s ago");
    let file = cluster.folder_of("fetched");
    succeed(fetch(&format!("backups/{}", names.lines().next().unwrap())).arg("-o").arg(&file));
    succeed(cluster.operator("restore --dry-run --snapshot").arg(file));
}
