//! Every command that takes a recipe, on a tiny one, the lab's, and one ten times as large.

use std::fs::{self, File};
use std::process::Command;
use std::time::Duration;

use kimg_tests::image::{Layout, Packing};
use kimg_tests::project::Project;
use kimg_tests::registry::Registry;
use kimg_tests::{Running, clouds, noise, succeed};
use nix::sched::{CloneFlags, unshare};

use crate::{RECIPE, heading, row, seconds};

const FILES: u64 = 200_000;
const IMAGES: u64 = 100;

/// Each with a script to run first. `FORMAT` is `raw` where the recipe can boot.
const COMMANDS: [(&str, &str, &str); 25] = [
    ("`init`", "", "init new"),
    ("`check`", "", "check recipe.toml"),
    ("`lock`, from nothing", "", "lock"),
    ("`fetch`, into an empty store", "", "fetch"),
    ("`build`, from downloads", "", "build --format FORMAT"),
    ("`build`, after an edit", "cp -rl out before; echo 1 >> edited", "build --format FORMAT"),
    ("`build`, with nothing changed", "", "build --format FORMAT"),
    ("`diff`", "", "diff before out"),
    ("`verify`", "rm -r before", "verify"),
    ("`inspect`", "", "inspect recipe.toml"),
    ("`build --format rootfs`", "rm -r out", "build --format rootfs"),
    ("`build --format oci`", "rm -r out", "build --format oci"),
    ("`push`", "", "push recipe.toml REGISTRY/node:1"),
    ("`store push`", "rm -r out", "store push recipe.toml --to REGISTRY/cache"),
    ("`store check`", "", "store check"),
    ("`store gc`", "", "store gc"),
    ("`build --format qcow2`", "", "build --format qcow2"),
    ("`build --format gce`", "rm -r out", "build --format gce"),
    ("`build --format iso`", "rm -r out", "build --format iso"),
    ("`build --format pxe`", "rm -r out", "build --format pxe"),
    ("`build --format update`", "rm -r out", "build --format update"),
    ("`run --container`, at first", "rm -r out", RUN),
    ("`run --container`, again", "", RUN),
    ("`bundle`", "", "bundle -o bundle"),
    (
        "`build --bundle`, with an empty store",
        "rm -r store",
        "build --bundle bundle --format FORMAT",
    ),
];
const RUN: &str = "run recipe.toml --container -- true";

pub fn on_three_recipes(_: &Project) {
    let tiny = "file = [{ path = '/etc/edited', source = 'edited' }]";
    let columns = [
        column(|_, _| tiny.into(), "rootfs", &["qcow2", "gce", "iso", "pxe", "update", "run"]),
        column(|_, _| RECIPE.into(), "raw", &[]),
        // An ISO's root, like a netboot's, must be under 4 GiB.
        column(write_large, "raw", &["iso", "pxe"]),
    ];
    heading(["Command", "Tiny", "Lab", "Large"]);
    for (at, (name, ..)) in COMMANDS.into_iter().enumerate() {
        let [tiny, lab, large] = columns.each_ref().map(|column| column[at].as_str());
        row([name, tiny, lab, large]);
    }
}

/// Commands with one of the `unfit` words are left blank.
fn column(
    entries: impl Fn(&Project, &Registry) -> String,
    format: &str,
    unfit: &[&str],
) -> Vec<String> {
    let (project, registry) = (Project::new(""), Registry::with_passwords());
    registry.admit(&project);
    project.set_recipe(&entries(&project, &registry));
    project.write("edited", "0");
    let cell = |(name, first, words): (&str, &str, &str)| {
        if words.split(' ').any(|word| unfit.contains(&word)) {
            return String::new();
        }
        project.shell(first);
        let cell =
            measure(&project, &words.replace("FORMAT", format).replace("REGISTRY", &registry.host));
        eprintln!("{name}: {cell}");
        cell
    };
    COMMANDS.map(cell).into()
}

/// Its time, and the peak memory of the largest process that it waited for.
fn measure(project: &Project, words: &str) -> String {
    let (kimg, mut timed) = (project.kimg(words), Command::new("time"));
    timed.args(["-f", "%M", "-o", "used"]).arg(kimg.get_program()).args(kimg.get_args());
    timed.envs(kimg.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let took = seconds(|| succeed(timed.current_dir(project.folder())));
    let memory = project.read("used").trim().parse::<u64>().unwrap() >> 10;
    format!("{took:.*} s, {memory} MiB", if took < 1.0 { 3 } else { 1 })
}

/// The lab's, with 2 GB of files in 4,000 folders, half of them text, and 2.5 GB of images.
fn write_large(project: &Project, registry: &Registry) -> String {
    for number in 0..FILES {
        let folder = project.path(&format!("payload/{}/{}", number % 40, number / 40 % 100));
        let size = if number % 100 == 0 { 500_000 } else { number * 7919 % 10_000 } as usize;
        let contents = match number / 100 % 2 {
            0 => noise(number, size),
            _ => hex::encode(noise(number, size / 2)).into(),
        };
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(format!("file-{number}")), contents).unwrap();
    }
    let image = |number: u64| {
        let layout = Layout::default();
        let layers = [20_000_000, 4_000_000, 1_000_000].map(|size| {
            layout.file("data", noise(FILES + number + size, size as usize), Packing::Zstd)
        });
        let name =
            registry.push(&format!("app{number}:1"), &layout, &layout.image(&layers.each_ref()));
        format!("\n[[image]]\nref = '{name}'")
    };
    let recipe = RECIPE.replace("[{", "[{ path = '/srv', source = 'payload' }, {");
    recipe + &String::from_iter((0..IMAGES).map(image))
}

/// The commands that hand a built image on, each in a network of its own.
pub fn delivering(_: &Project) {
    let mut project =
        Project::with_shared_store("extends = ['kimg:lab']\ndebian.packages = ['ipxe']");
    clouds::lead_to_stand_ins(&mut project);
    project.write("cluster.toml", "name = 'rack'\ncontrol_plane = ['192.0.2.11']");
    project.run("cluster init cluster.toml");
    project.run("fetch");
    heading(["Command", "Lab"]);
    let in_own_network = || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        project.shell("ip link set lo up; ip link add rack up type bridge; ip address add 192.0.2.1/24 dev rack");
        let _clouds = clouds::start(Command::new("env"));
        for (format, words) in
            [("raw", "aws --region eu-west-1"), ("gce", "gce --project p --bucket staging")]
        {
            project.run(&format!("build --format {format}"));
            row([
                &format!("`publish {}`", &words[..3]),
                &measure(&project, &format!("publish {words}")),
            ]);
        }
        project.run("build --format pxe");
        let mut serve = project.kimg("serve --cluster cluster.toml --interface rack");
        serve.stderr(File::create(project.path("log")).unwrap());
        let took = seconds(|| {
            let _serving = Running::start(&mut serve);
            project.await_text("log", "serving at", Duration::from_secs(60));
        });
        row(["`serve`, until it serves", &format!("{took:.1} s")]);
    };
    std::thread::scope(|scope| scope.spawn(in_own_network).join().unwrap());
}
