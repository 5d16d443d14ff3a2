//! Several clusters under one file.

use std::fs;

use kimg_tests::assert_has;
use kimg_tests::node::Node;
use kimg_tests::project::Project;

use crate::await_output;

const RECIPE: &str = "extends = ['kimg:lab']
    addon = [{ name = 'marked', manifest = 'marked.yaml' }, { name = 'peer', manifest = 'peer.yaml' }]
    [[image]]\nname = 'kimg.local/tls:1'\npackages = ['openssl']";
const FLEET: &str = "cluster = [{ file = 'east.toml', labels.side = 'a' }, { file = 'west.toml' }]
    addon = [{ name = 'marked', on.side = 'a' }]";
const MARKED: &str = "{ apiVersion: v1, kind: ConfigMap, metadata: { name: marked }, data: { by: 'in ${kimg.peers}' } }";
const PEER: &str = "
apiVersion: kimg/v1
kind: Certificate
metadata: { name: peer }
spec: { authority: peers, subject: '${kimg.cluster}', names: ['${kimg.cluster}.example'] }
---
apiVersion: v1
kind: Pod
metadata: { name: peer }
spec:
  hostNetwork: true
  volumes: [{ name: tls, secret: { secretName: peer, defaultMode: 0400 } }]
  containers:
    - name: peer
      image: kimg.local/tls:1
      workingDir: /tls
      volumeMounts: [{ name: tls, mountPath: /tls }]
      command: [/usr/bin/openssl, s_server, -www, -Verify, '1', -verify_return_error, -CAfile, ca.crt, -cert, tls.crt, -key, tls.key]
";

fn write_fleet(project: &Project, more: &str) {
    project.write("fleet.toml", FLEET);
    for (name, number) in [("east", 1), ("west", 2)] {
        let ranges =
            format!("pod_range = '10.10{number}.0.0/16'\nservice_range = '10.20{number}.0.0/16'");
        project.write(&format!("{name}.toml"), format!("name = '{name}'\nfleet = 'fleet.toml'\ncontrol_plane = ['192.0.2.{number}']\n{ranges}\n{more}"));
    }
}

#[test]
#[ignore = "slow: boots two clusters"]
fn clusters_trust_each_other_and_a_job_runs_once() {
    let project = Project::with_shared_store(RECIPE);
    project.write("marked.yaml", MARKED);
    project.write("peer.yaml", PEER);
    write_fleet(
        &project,
        "jobs.seed = { after = ['peer'], image = 'kimg.local/busybox:1', command = ['echo', '$(a) b'] }",
    );
    let fleet = Node::of_project(&project, &["--cluster=fleet.toml"]);
    for (own, other, address) in [("east", "west", "10.0.2.16"), ("west", "east", "10.0.2.15")] {
        await_output(&fleet, &format!("--context admin@{other} logs job/seed"), "$(a) b");
        let client = format!(
            "--context admin@{own} exec peer -- /usr/bin/openssl s_client -connect {address}:4433 -CAfile ca.crt \
             -cert tls.crt -key tls.key -verify_return_error -verify_hostname {other}.example"
        );
        assert_has(&fleet.ask(&client), "Verify return code: 0 (ok)");
        fleet.eventually(|| {
            // The server names the client that it has verified.
            let log = fleet.ask(&format!("--context admin@{other} logs peer"));
            log.contains(&format!("depth=0 CN={own}\nverify return:1")).then_some(()).ok_or(log)
        });
    }
    let marked = |name| {
        fleet.ask(&format!("--context admin@{name} get configmap marked --ignore-not-found -o jsonpath={{.data.by}}"))
    };
    assert_eq!([marked("east"), marked("west")], ["in east", ""]);

    // A second run would leave a Job behind.
    fleet.eventually(|| {
        fleet.operate("status").and_then(|it| if it.contains("add-on") { Err(it) } else { Ok(()) })
    });
    fleet.kubectl("--context admin@east delete job seed");
    fleet.cut_power("east-cp1");
    fleet.switch_on("east-cp1");
    fleet.eventually(|| fleet.operate("status"));
    fs::write(
        &fleet.cluster_file,
        FLEET
            .replace(", labels.side = 'a'", "")
            .replace("'west.toml'", "'west.toml', labels.side = 'a'"),
    )
    .unwrap();
    for _ in 0..2 {
        fleet.operate("apply --yes").unwrap();
        assert_eq!([marked("east"), marked("west")], ["", "in west"]);
        assert_eq!(fleet.ask("--context admin@east get jobs -o name"), "");
    }
}

#[test]
fn init_shares_one_seed_and_a_fleets_mistakes_are_named() {
    let project = Project::new("");
    write_fleet(&project, "");
    project.run("cluster init west.toml");
    let seed = |name| project.read(name).lines().find(|it| it.contains("seed")).unwrap().to_owned();
    assert_eq!(seed("east.secrets"), seed("west.secrets"));
    assert_ne!(project.read("east.fingerprint"), project.read("west.fingerprint"));
    project.refuse("cluster kubeconfig fleet.toml", &["is a fleet's file"]);
    for (file, old, new, cause) in [
        (
            "west.toml",
            "10.202.0.0/16",
            "10.101.8.0/24",
            "west's range 10.101.8.0/24 overlaps east's",
        ),
        ("west.toml", "'west'", "'east'", "two clusters are called east"),
        ("west.toml", "fleet =", "#", "does not name this fleet"),
        ("fleet.toml", "on.side", "on.sid", "no cluster has these labels"),
    ] {
        write_fleet(&project, "");
        project.write(file, project.read(file).replace(old, new));
        ["check fleet.toml", "check east.toml"]
            .iter()
            .for_each(|it| project.refuse(it, &[cause, "fleet.toml:"]));
    }
}
