//! What would break a boot breaks the build.

use kimg_tests::project::Project;

fn unit(service: &str) -> String {
    format!("[[file]]\npath = '/etc/systemd/system/a.service'\ntext = '''\n[Service]\n{service}'''")
}

#[test]
fn each_lint_names_the_file_and_can_be_waived() {
    let script = |text| format!("[[file]]\npath = '/usr/bin/a'\ntext = \"{text}\"");
    for (entry, path, flaw) in [
        ("[[file]]\npath = '/a'\nsource = '/usr/bin/tar'".into(), "/a", "needs libc.so.6"),
        (script("#!/usr/bin/python3"), "/usr/bin/a", "is run by /usr/bin/python3, which is absent"),
        (script("#!/bin/sh\\r\\n"), "/usr/bin/a", "save it with Unix line ends"),
        (unit("ExecStart=/usr/bin/a"), "/etc/systemd/system/a.service", "runs /usr/bin/a"),
        (unit("User=app"), "/etc/systemd/system/a.service", "runs as app"),
        (
            "[[file]]\npath = '/etc/machine-id'\ntext = 'abc'".into(),
            "/etc/machine-id",
            "same identity",
        ),
    ] {
        let project = Project::new(&entry);
        let waiver = format!("allow = [\"{path}\"]");
        project.refuse("build", &[flaw, &waiver, "recipe.toml:3:"]);
        project.set_recipe(&format!("{entry}\n[lint]\n{waiver}"));
        project.build();
    }
}

#[test]
fn an_image_must_have_its_entrypoint() {
    Project::new(
        "[[image]]\nname = 'app'\nentrypoint = ['/app']\nfiles = [{ path = '/app', text = '' }]",
    )
    .refuse("build", &["starts /app, which is not executable"]);
}
