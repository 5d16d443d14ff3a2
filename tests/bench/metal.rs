//! The formats that are made from the raw disk, and serving them.

use std::fs::{self, File};
use std::process::Command;
use std::time::Duration;

use kimg_tests::Running;
use kimg_tests::project::Project;
use nix::sched::{CloneFlags, unshare};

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

const CLIENTS: usize = 100;
const NGINX: &str = "daemon off; user root; pid nginx.pid; worker_processes auto; events {}
    http { access_log off; sendfile on; tcp_nopush on; server { listen 8080; root out/pxe; }
        client_body_temp_path .; fastcgi_temp_path .; proxy_temp_path .; scgi_temp_path .;
        uwsgi_temp_path .; }";

pub fn serve(_: &Project) {
    let project = Project::with_shared_store("extends = ['kimg:lab']\ndebian.packages = ['ipxe']");
    project.write("cluster.toml", "name = 'rack'\ncontrol_plane = ['192.0.2.11']");
    project.write("nginx.conf", NGINX);
    ["cluster init cluster.toml", "build --format pxe"].iter().for_each(|it| drop(project.run(it)));
    let in_own_network = || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        project.shell("ip link set lo up; ip link add rack up type bridge; ip address add 192.0.2.1/24 dev rack");
        let mut kimg = project.kimg("serve --cluster cluster.toml --interface rack");
        let kimg = Running::start(kimg.stderr(File::create(project.path("log")).unwrap()));
        let mut nginx = Command::new("nginx");
        let mut nginx = nginx
            .args("-e stderr -c nginx.conf -p".split(' '))
            .arg(project.folder())
            .spawn()
            .unwrap();
        project.await_text("log", "serving at", Duration::from_secs(60));

        let megabytes =
            (CLIENTS as u64 * project.path("out/pxe/root").metadata().unwrap().len()) as f64 / 1e6;
        let rate = |port| {
            let one = format!("-o /dev/null http://192.0.2.1:{port}/root ");
            let all = format!(
                "curl -fs --noproxy '*' -Z --parallel-immediate --parallel-max {CLIENTS} {}",
                one.repeat(CLIENTS)
            );
            megabytes / seconds(|| project.shell(&all))
        };
        let peak = || {
            let status = fs::read_to_string(format!("/proc/{}/status", kimg.0.id())).unwrap();
            let peak = status.split_once("VmHWM:").unwrap().1.split_whitespace().next();
            peak.unwrap().parse::<u64>().unwrap() / 1024
        };
        let idle = peak();
        let (ours, theirs): (Vec<_>, Vec<_>) = (0..3).map(|_| (rate(8180), rate(8080))).unzip();
        let (ours, theirs) = (median(ours), median(theirs));
        project.shell(&format!("kill {}", nginx.id()));
        nginx.wait().unwrap();
        let ratio = format!("{:.0}% of its rate", 100.0 * ours / theirs);
        row([
            "Serving 100 netboots",
            &format!("{ours:.0} MB/s"),
            &format!("nginx {theirs:.0} MB/s"),
            &ratio,
            "80%",
        ]);
        row([
            "Peak memory, after those",
            &format!("{} MiB", peak()),
            &format!("{idle} MiB before"),
            "",
            "flat",
        ]);
    };
    std::thread::scope(|scope| scope.spawn(in_own_network).join().unwrap());
}
