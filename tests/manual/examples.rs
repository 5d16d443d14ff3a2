//! Every example in the manual is one that kimg takes, and that its schemas take.

use std::fs;
use std::process::Command;

use kimg_tests::project::Project;
use kimg_tests::{assert_has, attempt, kimg, shell, succeed, workspace};
use serde_json::Value;

fn pages() -> Vec<(String, String)> {
    let read = |page: &str| (page.to_owned(), fs::read_to_string(workspace().join(page)).unwrap());
    shell(workspace(), "ls README.md docs/*.md").lines().map(read).collect()
}

fn blocks(language: &str) -> Vec<String> {
    let of_page = |(_, text): (String, String)| {
        let blocks = text.split("```").skip(1).step_by(2);
        Vec::from_iter(blocks.filter_map(|it| Some(it.strip_prefix(language)?.to_owned())))
    };
    pages().into_iter().flat_map(of_page).collect()
}

/// A folder with kimg's schemas, and the files that examples name.
fn project() -> Project {
    let project = Project::new("");
    for kind in ["recipe", "cluster", "fleet"] {
        project.write(&format!("{kind}.schema"), project.run(&format!("schema {kind}")));
    }
    for (name, third) in [("east", 1), ("west", 2)] {
        let ranges =
            format!("pod_range = '10.{third}.0.0/16'\nservice_range = '10.0.{third}.0/24'");
        let head = format!("name = '{name}'\ncontrol_plane = ['192.0.2.1']\nfleet = 'fleet.toml'");
        project.write(&format!("{name}.toml"), format!("{head}\n{ranges}"));
    }
    project.write("app.tar", "");
    project
}

/// What Python's jsonschema finds wrong with the files, each of which comes with its kind.
fn judge(project: &Project, files: &[(&str, Value)]) -> Result<String, String> {
    let script = "import json, jsonschema
for kind, file in json.load(open('files')):
    jsonschema.validate(file, json.load(open(kind + '.schema')))";
    project.write("files", serde_json::to_string(files).unwrap());
    attempt(Command::new("/usr/bin/python3").args(["-c", script]).current_dir(project.folder()))
}

/// An example's kind, and the example with what a whole file must have besides.
fn completed(example: &str, project: &Project) -> (&'static str, toml::Table) {
    let example = example.replace('…', "");
    let own: toml::Table = toml::from_str(&example).unwrap();
    let knows_all = |kind: &str| {
        let schema: Value = serde_json::from_str(&project.read(&format!("{kind}.schema"))).unwrap();
        own.keys().all(|key| schema["properties"].get(key).is_some())
    };
    let kind = ["recipe", "cluster", "fleet"].into_iter().find(|kind| knows_all(kind));
    let rest = match kind {
        Some("recipe") => "name = 'a'\nextends = ['kimg:lab']\nvars.tool = '1.2.3'",
        Some("cluster") => {
            "name = 'a'\ncontrol_plane = ['192.0.2.1']
            registries.'registry.example.org' = { username = 'a', password_variable = 'B' }"
        }
        _ => "",
    };
    let mut whole: toml::Table = toml::from_str(rest).unwrap();
    whole.extend(own);
    (kind.unwrap_or("config"), whole)
}

#[test]
fn the_toml_examples_and_the_built_in_recipes_are_valid() {
    let (project, mut files) = (project(), Vec::new());
    for example in blocks("toml") {
        let (kind, whole) = completed(&example, &project);
        project.write(&format!("{kind}.toml"), whole.to_string());
        if kind == "config" {
            project.set_recipe("");
            project.run("lock");
            fs::remove_file(project.path("config.toml")).unwrap();
        } else {
            let said = attempt(&mut project.kimg(&format!("check {kind}.toml")));
            assert_has(&said.unwrap_or_else(|said| panic!("{example}\n{said}")), kind);
            files.push((kind, serde_json::to_value(whole).unwrap()));
        }
    }
    for recipe in shell(workspace(), "ls recipes/*.toml").lines() {
        files.push((
            "recipe",
            toml::from_slice(&fs::read(workspace().join(recipe)).unwrap()).unwrap(),
        ));
    }
    assert!(files.len() > 40);
    judge(&project, &files).unwrap();
}

#[test]
fn the_schemas_refuse_mistakes() {
    let project = project();
    for (kind, text, complaint) in [
        ("recipe", "debian.pakages = []", "'pakages' was unexpected"),
        ("recipe", "file = [{ path = '/a', text = '', mode = 755 }]", "755 is not of type"),
        ("cluster", "name = 'a'", "'control_plane' is a required property"),
        ("cluster", "name = 'a'\ncontrol_plane = []\nflags.kubelt = {}", "kubelt"),
        ("fleet", "cluster = [{ labels = {} }]", "'file' is a required property"),
    ] {
        assert_has(
            &judge(&project, &[(kind, toml::from_str(text).unwrap())]).unwrap_err(),
            complaint,
        );
    }
}

#[test]
fn the_cloud_config_examples_have_their_whole_effect() {
    let (project, examples) = (Project::new(""), blocks("yaml"));
    assert!(examples.len() > 1);
    for example in examples.iter().filter(|it| !it.contains("apiVersion")) {
        project.write("user-data", format!("#cloud-config{example}"));
        assert_eq!(project.progress("check user-data"), "");
    }
}

#[test]
fn every_command_and_option_that_the_manual_names_exists() {
    let inline = pages().into_iter().flat_map(|(_, text)| {
        Vec::from_iter(text.replace("```", "").split('`').skip(1).step_by(2).map(String::from))
    });
    let lines = blocks("sh").concat().replace("sudo ", "");
    let commands = Vec::from_iter(
        inline.chain(lines.lines().map(String::from)).filter(|it| it.starts_with("kimg ")),
    );
    assert!(commands.len() > 100);
    for command in commands {
        let own = command.split(" -- ").next().unwrap().split('#').next().unwrap();
        let words = Vec::from_iter(own.split([' ', '\n', '[', ']', '|', '\\']).skip(1));
        let depth = if ["cluster", "store", "publish"].contains(&words[0]) { 2 } else { 1 };
        let help = succeed(kimg().args(words.iter().take(depth)).arg("--help"));
        for option in words.iter().filter(|word| word.starts_with('-')) {
            assert!(help.contains(option), "{command}");
        }
    }
}

#[test]
fn every_link_leads_to_a_page_and_a_heading() {
    for (page, text) in pages() {
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let own = workspace().join(&page);
            let target = if file.is_empty() { own } else { own.with_file_name(file) };
            let is_it = |line: &str| {
                let words = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
                line.starts_with('#')
                    && words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
                        == anchor
            };
            let has_anchor = || fs::read_to_string(&target).unwrap().lines().any(is_it);
            assert!(target.exists() && (anchor.is_empty() || has_anchor()), "{page}: {link}");
        }
    }
}
