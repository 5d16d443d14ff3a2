//! Images that differ in all that a node's own state could hide.

use std::process::Command;

use kimg_tests::node::Node;
use kimg_tests::project::Project;
use serde_json::json;

/// Adding a user copies the account files into the node's state.
pub const USER_DATA: &str = "#cloud-config\nusers: [{ name: local }]";

pub fn recipe(mark: &str, more: &str) -> String {
    format!(
        "extends = ['kimg:lab']\nuser = [{{ name = '{mark}' }}]\n{more}
        [[file]]\npath = '/etc/mark'\ntext = '{mark}'
        [[file]]\npath = '/usr/lib/cni/bandwidth'\ntext = '{mark}'\nreplace = true
        [[image]]\nname = 'kimg.local/mark:1'\npackages = ['busybox-static']
        files = [{{ path = '/mark', text = '{mark}' }}]
        [[image]]\nname = 'kimg.local/tagged:{mark}'\nfiles = [{{ path = '/mark', text = '{mark}' }}]"
    )
}

/// Builds that recipe, and gives the command that upgrades to it.
pub fn upgrade_to(cluster: &Node, project: &Project, recipe: &str, options: &str) -> Command {
    project.set_recipe(recipe);
    project.run("build --format update");
    let mut command = cluster.operator(&format!("upgrade {options} --image"));
    command.arg(project.path("out/t.update"));
    command
}

/// Checks a baked tag, a file of /etc, a CNI plugin and the users, as a pod on that node sees them.
#[track_caller]
pub fn assert_runs(cluster: &Node, node: &str, mark: &str) {
    let script = "cat /mark; chroot /host cat /etc/mark /opt/cni/bin/bandwidth; \
                  grep -Eo '^(local|old|new):' /host/etc/passwd | sort | tr -d '\\n'";
    let container = json!({
        "name": "look",
        "image": "kimg.local/mark:1",
        "command": ["/usr/bin/busybox", "sh", "-c", script],
        "volumeMounts": [{ "name": "host", "mountPath": "/host" }],
    });
    let volumes = json!([{ "name": "host", "hostPath": { "path": "/" } }]);
    let spec = json!({ "nodeName": node, "restartPolicy": "Never", "containers": [container], "volumes": volumes });
    cluster.create(
        &json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "look" }, "spec": spec }),
    );
    cluster.ask("wait --for=jsonpath={.status.phase}=Succeeded pod/look");
    assert_eq!(cluster.ask("logs look"), format!("{mark}{mark}{mark}local:{mark}:"));
    cluster.kubectl("delete pod look");
}
