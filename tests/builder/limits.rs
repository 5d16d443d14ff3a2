//! Input past a stated limit is refused by name, within a cap on memory and processor time.

use std::process::Command;

use kimg_tests::project::Project;
use kimg_tests::{assert_has, attempt, kimg_path};

#[track_caller]
fn assert_refused(project: &Project, arguments: &str, cause: &str) {
    let mut capped = Command::new("prlimit");
    capped.args(["--data=400000000", "--cpu=20"]).arg(kimg_path()).args(arguments.split(' '));
    capped.env("KIMG_STORE", "store").env("KIMG_CONFIG", "/dev/null");
    let said = attempt(capped.current_dir(project.folder())).unwrap_err();
    ["exit status: 1\n", cause].iter().for_each(|part| assert_has(&said, part));
}

fn repeated(count: usize, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect()
}

#[test]
fn recipes() {
    let unit = "[Install]\nWantedBy=b.target\nAlso=a@x%i.service a@y%i.service";
    for (entries, cause) in [
        (format!("#{}", "a".repeat(4 << 20)), "over 4 MiB"),
        (format!("a = {}", "[".repeat(100_000)), "recurs"),
        (repeated(1001, |it| format!("vars.a{it} = ''\n")), "over 1000 variables"),
        (
            format!("vars.a = '{}'\narch = '{}'", "a".repeat(1 << 20), "${a}".repeat(3000)),
            "grows past",
        ),
        (
            format!(
                "vars = {{ a = '', b = '{}', c = '{}' }}\narch = '${{c}}'",
                "${a}".repeat(500),
                "${b}".repeat(500)
            ),
            "grows past",
        ),
        (
            repeated(10_001, |it| format!("[[file]]\npath = '/{it}'\ntext = ''\n")),
            "over 10000 entries",
        ),
        (format!("remove = ['{}']", "*a".repeat(100_000)), "too many, or too long"),
        (
            format!("file = [{{ path = '{}', text = '' }}]", "/a".repeat(200)),
            "over 128 folders deep",
        ),
        (
            format!(
                "services.enable = ['a@b']\n[[file]]\npath = '/etc/systemd/system/a@.service'\ntext = {unit:?}"
            ),
            "over 1000 units",
        ),
    ] {
        assert_refused(&Project::new(&entries), "build", cause);
    }
}

#[test]
fn user_data_and_network_configs() {
    let project = Project::new("");
    for (file, text, cause) in [
        ("user-data", "a".repeat(5 << 20), "4 MiB"),
        ("network", "#".repeat(5 << 20), "over 4 MiB"),
        ("user-data", "[".repeat(3 << 20), "over 128 deep"),
        (
            "user-data",
            format!("a: &a [{}]\nb: [{}]", "{a: 1},".repeat(2000), "*a,".repeat(2000)),
            "too many values",
        ),
        (
            "user-data",
            format!(
                "volumes: [{}]",
                repeated(300, |it| format!("{{mount: /srv/{it}, size: 1G}},"))
            ),
            "over 256 entries",
        ),
    ] {
        project.write(file, format!("#cloud-config\n{text}"));
        assert_refused(&project, &format!("check {file}"), cause);
    }
}

#[test]
fn an_archive_with_an_endless_name() {
    let project = Project::new("archive = [{ source = 'a.tar' }]");
    let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(0);
    tar.append_data(&mut header, "a".repeat(2 << 20), &[][..]).unwrap();
    project.write("a.tar", tar.into_inner().unwrap());
    assert_refused(&project, "build", "over 1 MiB of names");
}
