use std::io::Write;

use flate2::write::GzEncoder;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use time::OffsetDateTime;

use super::*;
use crate::config::{Component, Flags, Role, Secrets, Settings};

fn sample() -> NodeConfig {
    let secrets = Secrets::generate(OffsetDateTime::now_utc()).unwrap();
    let cluster = Settings::new("lab".parse().unwrap(), vec!["192.0.2.1".parse().unwrap()]);
    NodeConfig::new(cluster, Role::control_plane(secrets))
}

fn error(text: &str) -> String {
    format!("{:#}", UserData::parse(text.as_bytes()).unwrap_err())
}

type Wrapping = fn(&[u8]) -> Vec<u8>;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// As Terraform's `cloudinit_config` writes it.
fn multipart(parts: &[(&str, &str)]) -> String {
    let mut text =
        "Content-Type: multipart/mixed;\n\tboundary=\"B\"\nMIME-Version: 1.0\r\n\r\n".to_owned();
    for (headers, body) in parts {
        text += &format!("--B\r\nContent-Transfer-Encoding: 7bit\r\n{headers}\r\n\r\n{body}\r\n");
    }
    text + "--B--\r\n"
}

fn scripts(user_data: &UserData) -> Vec<&str> {
    user_data.scripts.iter().map(|script| str::from_utf8(&script.0).unwrap()).collect()
}

/// Serves each URL as an include of itself, but for one.
struct Site;

impl Surroundings for Site {
    fn include(&mut self, url: &str) -> Result<Vec<u8>> {
        Ok(match url {
            "http://site/script?key" => gzip(b"#!/bin/sh\nincluded"),
            _ => format!("#include {url}").into(),
        })
    }

    fn variable(&self, path: &[&str]) -> Option<String> {
        match path {
            ["v1", "name"] => Some("one".into()),
            ["v1", "prose"] => Some("x\nruncmd: [reboot]".into()),
            _ => None,
        }
    }
}

#[test]
fn every_wrapping_in_every_other_means_the_same() {
    let text = render(&sample()).unwrap() + "runcmd:\n- |\n  a\n  b\n";
    let plain = UserData::parse(text.as_bytes()).unwrap();
    assert!(plain.kimg.is_some() && plain.scripts.len() == 1);
    let texts = [
        format!("\u{feff}{}", text.replace('\n', "\r\n")),
        format!("\n  \n---\n{text}"),
        format!("## template: jinja\r\n{}", text.replace('\n', "\r\n")),
        format!("#cloud-config-archive\n{}", json!([{ "content": text }])),
        multipart(&[("Content-Type: text/plain", &text)]),
    ];
    let wrappings: [Wrapping; 4] = [
        <[u8]>::to_vec,
        gzip,
        |bytes| (BASE64_STANDARD.encode(bytes) + "\r\n").into(),
        |bytes| followed_by(&[bytes], "").into(),
    ];
    for text in &texts {
        for (inner, outer) in wrappings.iter().flat_map(|a| wrappings.iter().map(move |b| (a, b))) {
            let wrapped = outer(&inner(text.as_bytes()));
            assert!(is_user_data(&wrapped));
            assert_eq!(UserData::parse(&wrapped).unwrap(), plain);
            assert_eq!(cloud_configs_in(&wrapped).len(), 1);
        }
    }
}

#[test]
fn scripts_run_in_the_order_of_their_names_with_unix_line_ends() {
    let text = multipart(&[
        ("Content-Disposition: attachment; filename=\"z.sh\"", "#!/bin/sh\r\nlast\r\n"),
        ("Content-Type: text/cloud-config", "runcmd: [[echo, \"it's $x\", 1]]"),
        ("Content-Type: text/x-shellscript", "first"),
        ("Content-Type: text/part-handler", "import os"),
    ]);
    let user_data = UserData::parse(text.as_bytes()).unwrap();
    let expected =
        ["#!/bin/sh\nfirst", "#!/bin/sh\n'echo' 'it'\\''s $x' '1'\n", "#!/bin/sh\nlast\n"];
    assert_eq!(scripts(&user_data), expected);
    assert_eq!(user_data.refused[0].what, "part 4");
}

#[test]
fn includes_and_variables_come_from_the_surroundings() {
    let resolve = |text: &str| UserData::resolve(text.as_bytes(), &[], None, &mut Site);
    let included = resolve("#include\n# a comment\nhttp://site/script?key\n").unwrap();
    assert_eq!(scripts(&included), ["#!/bin/sh\nincluded"]);
    let template = |line| resolve(&format!("## template: jinja\n#!/bin/sh\n{line}"));
    assert_eq!(scripts(&template("{{v1.name}} {{ v1['name'] }}").unwrap()), ["#!/bin/sh\none one"]);

    for (outcome, cause) in [
        (resolve("#include http://site/loop?key"), "wrapped over 16 deep"),
        (template("{{ v1.nome }}"), "line 3: this platform has no variable `v1.nome`"),
        (template("{{ v1.prose }}"), "line 3: `v1.prose` holds a space"),
        (template("{% if v1.name %}"), "line 3: of Jinja, only variables"),
    ] {
        let said = format!("{:#}", outcome.unwrap_err());
        assert!(said.contains(cause) && !said.contains("?key"), "{said}");
    }
}

#[test]
fn mistakes_are_told_by_part_line_and_cause() {
    let second =
        |body| multipart(&[("X: y", "#!/bin/sh"), ("Content-Type: text/cloud-config", body)]);
    for (text, cause) in [
        ("# cloud-config\nruncmd: []", "line 1 is not `#cloud-config`"),
        ("#cloud-config\n- runcmd", "line 2: the document must be a table"),
        ("#cloud-config\nruncmd:\n- a\n- echo a: b", "line 4: `runcmd.1` must be text; quote it"),
        ("#cloud-config\nruncmd:\n\t- a", "at line 3"),
        ("#cloud-config\nusers:\n- name: --root", "line 3: `users.0.name` must be a name"),
        ("#cloud-config\nusers:\n- {name: a, sudo: \"x\\ny\"}", "`users.0.sudo` must be one line"),
        ("#cloud-config\nntp: {servers: ['%H']}", "`ntp.servers.0` must be one word"),
        ("#cloud-config\nwrite_files:\n- {path: /etc/a, permissions: 644}", "as in '0644'"),
        ("#cloud-config\nvolumes: [{mount: /var, size: 1G}]", "does not hide /var/lib/kimg"),
        ("#cloud-config\nvolumes: [{mount: /srv, size: 100}]", "a size with its unit"),
        (&second("a: b").replace("--B--", ""), "was it cut short?"),
        ("#cloud-config\nvolumes:\n- mount: “/srv”\n  size: 1G", "is in curly quotes"),
        ("#cloud-config\nvolumes: [{mount: /srv, serial: 1234E5}]", "must be in quotes"),
        ("#cloud-config\nhostname:\u{a0}a\nfqdn: b", "line 2 has a non-breaking space"),
        ("#cloud-config\nssh_authorized_keys: [a\u{a0}b]", "no non-breaking space"),
        ("#!/bin/sh\recho a\r", "end in CR alone"),
        (&second("#cloud-config").replace("g\r\n\r\n", "g\r\n"), "part 2: a blank line must"),
        (&second("\nhostname: a b"), "part 2: line 2: `hostname` must be a DNS name"),
    ] {
        assert!(error(text).contains(cause), "{}", error(text));
    }
}

#[test]
fn what_unpacks_past_the_limit_is_refused() {
    let large = gzip(&[b"#!/bin/sh\n", &*vec![b'#'; MAX_UNPACKED]].concat());
    assert!(UserData::parse(&large).unwrap_err().to_string().contains("over 4 MiB"));
}

#[test]
fn what_an_image_cannot_do_is_named_with_the_recipe_key() {
    let text = b"#cloud-config\npackages: [vim]\nwrite_files: [{path: /usr/bin/x}]";
    let said = UserData::parse(text).unwrap().refused.into_iter().map(|it| it.to_string());
    let expected = [
        "`write_files.0` has no effect: its path is read-only: add it to the recipe as a `[[file]]`",
        "`packages` has no effect: list packages under `[debian] packages` in the recipe",
    ];
    assert_eq!(said.collect::<Vec<_>>(), expected);
}

#[test]
fn a_newer_version_is_refused_as_such() {
    let newer = render(&sample()).unwrap().replace("version: 1", "version: 2\n  novelty: 1");
    assert!(error(&newer).contains("version 2 needs a newer kimg"), "{}", error(&newer));
}

#[test]
fn no_damage_to_a_line_gets_a_secret_quoted() {
    let text = render(&sample()).unwrap();
    let lines: Vec<_> = text.lines().collect();
    let words = text.split_once("secrets:").unwrap().1.split_whitespace();
    let secrets: Vec<_> = words.filter(|word| word.len() > 30).collect();
    let damages: [fn(&str) -> String; 5] = [
        |_| String::new(),
        |line| line.trim().into(),
        |line| format!("      {}: x", line.trim()),
        |line| line.replace(':', ""),
        |line| line.replace("|", "").replace("secret: ", "secret: x"),
    ];
    for index in 0..lines.len() {
        for damage in damages {
            let (before, after) = (lines[..index].join("\n"), lines[index + 1..].join("\n"));
            let damaged = format!("{before}\n{}\n{after}", damage(lines[index]));
            let said = match UserData::parse(damaged.as_bytes()) {
                Ok(parsed) => format!("{:?}", parsed.refused),
                Err(error) => format!("{error:#}"),
            };
            assert!(!secrets.iter().any(|secret| said.contains(secret)), "{said}");
        }
    }
}

#[test]
fn a_script_that_is_labelled_a_boothook_runs_at_every_boot() {
    let message = multipart(&[("Content-Type: text/cloud-boothook", "#!/bin/sh\n:")]);
    for message in [message.replace("--B--", "--B"), message] {
        let user_data = UserData::parse(message.as_bytes()).unwrap();
        assert_eq!((user_data.boot_scripts.len(), user_data.scripts.len()), (1, 0));
    }
}

#[test]
fn aliases_do_not_multiply_a_files_size() {
    let content = BASE64_STANDARD.encode(gzip(&[0; 3 << 20]));
    let file = format!("&a {{path: /etc/a, encoding: gz+b64, content: {content}}}");
    assert!(error(&format!("#cloud-config\nwrite_files: [{file}, *a]")).contains("past 4 MiB"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_flag_value_arrives_unchanged(value in "[^\0]{0,30}|true|no|~|0o7|1e3|[ \r\n#:%$\"']{1,9}") {
        let mut sent = sample();
        let flags = Flags([("x".into(), value)].into());
        sent.cluster.flags.insert(Component::Kubelet, flags);
        prop_assert_eq!(UserData::parse(render(&sent).unwrap().as_bytes()).unwrap().kimg, Some(sent));
    }
}
