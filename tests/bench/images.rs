//! Images from a registry: how fast they are fetched, and what unused ones cost.

use std::collections::BTreeMap;
use std::time::Duration;

use kimg_tests::image::{Blob, Layout, Packing};
use kimg_tests::project::Project;
use kimg_tests::registry::{PASSWORD, Registry, USER};
use kimg_tests::{kimg_path, noise, relay};

use crate::boot::timed_lines;
use crate::build::peak_memory;
use crate::{RECIPE, median, row, seconds};

const MB: usize = 1_000_000;
const IMAGES: usize = 20;

/// Each image has both base layers, one of four runtimes, and a layer of its own: 225 MB in all.
/// Returns the path of each layer.
fn publish_family(registry: &Registry) -> Vec<String> {
    let layout = Layout::default();
    let layer =
        |seed, megabytes| layout.file("data", noise(seed as u64, megabytes * MB), Packing::Gzip);
    let (bases, runtimes) =
        ([layer(100, 30), layer(101, 15)], [200, 201, 202, 203].map(|it| layer(it, 20)));
    let mut paths = BTreeMap::new();
    for number in 0..IMAGES {
        let layers: [&Blob; _] = [&bases[0], &bases[1], &runtimes[number % 4], &layer(number, 5)];
        let index = layout.index(&[("linux/amd64", &layout.image(&layers))]);
        registry.push(&format!("app{number}:1"), &layout, &index);
        paths.extend(
            layers.map(|it| (it.hex().to_owned(), format!("app{number}/blobs/{}", it.digest()))),
        );
    }
    paths.into_values().collect()
}

pub fn fetch(_: &Project) {
    let registry = Registry::with_passwords();
    let layers = publish_family(&registry);
    let far = relay::distant(&registry.host, Duration::from_millis(50));
    for (place, host, peer_runs) in [("on loopback", &registry.host, 3), ("50 ms away", &far, 1)] {
        let names: Vec<_> = (0..IMAGES).map(|number| format!("{host}/app{number}:1")).collect();
        let entries: String = names.iter().map(|it| format!("[[image]]\nref = '{it}'\n")).collect();
        let project = Project::new(&entries);
        registry.admit_at(&project, host);
        let tags: String = (0..IMAGES).map(|number| format!("    app{number}: ['1']\n")).collect();
        project.write("sync.yml", format!("{host}:\n  images:\n{tags}"));

        let exports = registry.exports()
            + "export DOCKER_CONFIG=docker REGISTRY_AUTH_FILE=docker/config.json";
        let time = |runs: u32, script: &str| {
            let run = |_| {
                project.shell("rm -rf got recipe.lock; mkdir got");
                seconds(|| project.shell(&format!("{exports}\n{script}")))
            };
            median((0..runs).map(run).collect())
        };
        let urls = layers.iter().map(|path| format!(" -O https://{host}/v2/{path}"));
        let ours =
            time(5, &format!("KIMG_STORE=got KIMG_CONFIG=/dev/null {:?} fetch", kimg_path()));
        let floor = time(
            5,
            &format!(
                "cd got; curl -fsS --http1.1 --parallel --parallel-immediate --cacert $SSL_CERT_FILE \
                    -u {USER}:{PASSWORD}{}
                ls | xargs -P 2 -n 13 openssl dgst -sha256",
                String::from_iter(urls)
            ),
        );
        let crane = time(
            peer_runs,
            &format!("crane pull --platform linux/amd64 --format oci {} got", names.join(" ")),
        );
        let skopeo =
            time(peer_runs, "skopeo --insecure-policy sync --src yaml --dest dir sync.yml got");

        let (work, figure) = (format!("Fetching {IMAGES} images {place}"), format!("{ours:.2} s"));
        let peers = format!("crane pull {crane:.2} s, skopeo sync {skopeo:.2} s");
        row([&work, &figure, &peers, &format!("{:.1}× as fast", crane.min(skopeo) / ours), "2×"]);
        let ratio = format!("{:.2}× the floor", ours / floor);
        row(["The same", &figure, &format!("bare copy {floor:.2} s"), &ratio, "or 1.25×"]);
    }
}

pub fn ballast(project: &Project) {
    let registry = Registry::with_passwords();
    let mut data = noise(0, 500 * MB);
    let entry = |number: u8| {
        // Every stretch differs between images, so that nothing can be shared.
        data.iter_mut().step_by(1000).for_each(|byte| *byte = number);
        let layout = Layout::default();
        let image = layout.image(&[&layout.file("data", &data, Packing::Plain)]);
        format!(
            "[[image]]\nref = '{}'\n",
            registry.push(&format!("unused{number}"), &layout, &image)
        )
    };
    let entries: String = (0..10).map(entry).collect();
    registry.admit(project);
    project.write("heavy.toml", format!("name = 'heavy'\n{RECIPE}\n{entries}"));
    project.shell("cp recipe.lock heavy.lock");
    peak_memory(project, "Peak memory, fetching and baking 5 GB of images", "build heavy.toml");
    drop(registry);
    project.shell("rm -r out");

    let recipes = ["recipe.toml", "heavy.toml"];
    let boot = || recipes.map(|recipe| timed_lines(project, recipe, "echo")[0].1);
    // The first boots unpack the roots.
    boot();
    let runs: Vec<_> = (0..7).map(|_| boot()).collect();
    let [light, heavy] = [0, 1].map(|at| median(runs.iter().map(|run| run[at]).collect()));
    let (beside, ratio) =
        (format!("without them {light:.2} s"), format!("{:+.1}%", (heavy / light - 1.) * 100.));
    row([
        "Container node Ready, with those images",
        &format!("{heavy:.2} s"),
        &beside,
        &ratio,
        "under 5%",
    ]);
}
