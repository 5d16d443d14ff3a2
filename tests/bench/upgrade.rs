//! An upgrade after one file has changed.

use kimg_tests::node::Node;
use kimg_tests::project::Project;
use kimg_tests::succeed;
use serde_json::Value;

use crate::{row, seconds};

const NODES: f64 = 3.0;

pub fn speed(project: &Project) {
    let cluster = Node::of_project(project, &["--workers", "2"]);
    // A container's first root is a folder, which has no blocks to lend. So the second is timed.
    let [_, (took, report)] = ["first", "a second, which is longer"].map(|text| {
        project.write("edited", text);
        project.run("build --format update");
        let (mut upgrade, mut report) =
            (cluster.operator("upgrade --yes --json --image"), String::new());
        let took = seconds(|| report = succeed(upgrade.arg(project.path("out/t.update"))));
        (took, serde_json::from_str::<Value>(&report).unwrap())
    });
    let turns = report["turns"].as_array().unwrap().iter();
    let waited: f64 = turns
        .flat_map(|it| [&it["drain_seconds"], &it["reboot_seconds"]])
        .flat_map(Value::as_f64)
        .sum();
    let size = project.path("out/t.update").metadata().unwrap().len() as f64 / 1e6;
    let moved = report["bytes_moved"].as_f64().unwrap() / NODES / 1e6;
    let share = format!("{:.2}%", 100.0 * moved / size);
    row([
        "Sent to upgrade a node by one file",
        &format!("{moved:.2} MB"),
        &format!("the image, {size:.0} MB"),
        &share,
        "1%",
    ]);
    let each = format!("{:.2} s", (took - waited) / NODES);
    row(["Its time, but for draining and rebooting", &each, "", "", "3 s"]);
}
