//! The formats that are made from the raw disk.

use kimg_tests::project::Project;

use crate::{median, row, seconds};

pub fn formats(project: &Project) {
    let time = |formats: &str| {
        let run = |_| {
            project.shell("rm -rf out");
            seconds(|| project.run(&format!("build --format {formats}")))
        };
        median((0..3).map(run).collect())
    };
    project.run("build");
    let raw = time("raw");
    let convert = "qemu-img convert -c -f raw -O qcow2 out/t.raw theirs; sync theirs; rm theirs";
    let theirs = seconds(|| project.shell(convert));
    for format in ["qcow2", "iso", "pxe", "gce"] {
        let added = time(&format!("raw,{format}")) - raw;
        let [beside, ratio, target] = match format {
            "qcow2" => [
                format!("qemu-img convert -c {theirs:.1} s"),
                format!("{:.1}× as fast", theirs / added),
                "2 s; 5×".into(),
            ],
            _ => [String::new(), String::new(), "2 s".into()],
        };
        row([&format!("Adding `{format}`"), &format!("{added:.2} s"), &beside, &ratio, &target]);
    }
}
