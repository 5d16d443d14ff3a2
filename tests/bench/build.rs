//! The builder's time, memory and output size.

use std::os::unix::fs::MetadataExt;

use kimg_tests::kimg_path;
use kimg_tests::project::Project;

use crate::mkosi::Mkosi;
use crate::{RECIPE, median, row, seconds};

const BUILD: &str = "build --locked --offline --format raw";
const FORGET: &str = "rm -rf out store/v1/packs store/v1/notes";

pub fn speed(project: &Project) {
    let time = |runs: u32, prepare: &str| {
        let run = |_| {
            project.shell(prepare);
            seconds(|| project.run(BUILD))
        };
        median((0..runs).map(run).collect())
    };
    let (cold, edited, unchanged) = (time(3, FORGET), time(5, "echo 1 >> edited"), time(21, ":"));
    let size = project.path("out/t.raw").metadata().unwrap().blocks() * 512;

    let mkosi = Mkosi::set_up(project);
    let (incremental, clean) = (mkosi.rebuild(), mkosi.clean_build());
    for (work, ours, peer, theirs, target) in [
        ("`raw` from downloads", cold, "mkosi", clean, "8×"),
        ("After editing one file", edited, "mkosi --incremental", incremental, "25×"),
        ("Nothing changed", unchanged, "mkosi --incremental", incremental, "500×"),
    ] {
        let ratio = format!("{:.1}× as fast", theirs / ours);
        row([work, &format!("{ours:.3} s"), &format!("{peer} {theirs:.1} s"), &ratio, target]);
    }
    let [ours, theirs] = [size, mkosi.allocated()].map(|bytes| bytes / 1_000_000);
    row(["Disk, allocated", &format!("{ours} MB"), &format!("mkosi {theirs} MB"), "", "300 MB"]);
}

pub fn memory(project: &Project) {
    let measure = |work| peak_memory(project, work, BUILD);
    measure("Peak memory");
    project.shell(
        "mkdir payload; noise() { openssl enc -aes-128-ctr -K 0 -iv $1 < /dev/zero 2> /dev/null || true; }
        noise 1 | head -c 3000000000 > payload/large
        noise 2 | head -c 2000000000 | split --bytes 20000 --suffix-length 4 - payload/",
    );
    project.set_recipe(&RECIPE.replace("[{", "[{ path = '/srv', source = 'payload' }, {"));
    measure("The same, with 5 GB more in 100,000 files");
    project.set_recipe(RECIPE);
    project.shell(&format!("{FORGET} payload"));
}

pub fn peak_memory(project: &Project, work: &str, arguments: &str) {
    let time = format!("command time -f '%M %e' -o used {:?}", kimg_path());
    let settings = "KIMG_STORE=store DOCKER_CONFIG=docker";
    let used =
        project.shell(&format!("{FORGET}; {settings} {time} {arguments} > /dev/null; cat used"));
    let (kib, seconds) = used.split_once(' ').unwrap();
    let figure = format!("{} MiB, in {seconds} s", kib.parse::<u64>().unwrap() >> 10);
    row([work, &figure, "", "", "400 MiB"]);
}
