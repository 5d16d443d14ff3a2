//! Damaged inputs for the library's parsers.

use time::OffsetDateTime;

use crate::addon::placeholder;
use crate::config::network::Network;
use crate::config::user_data::{self, UserData};
use crate::config::{NodeConfig, Role, Secrets, Settings};
use crate::image::verity::Verity;
use crate::pki::{ALWAYS, Authority, Facts};
use crate::progress::Event;

const CLOUD_CONFIG: &str = "#cloud-config
hostname: a
merge_how: list(append)+dict(no_replace,recurse_list)+str()
groups: [{ crew: [ada] }]
users: [default, { name: ada, uid: 1500, groups: 'adm, b', sudo: ['ALL=(ALL) ALL'], passwd: x }]
chpasswd: { list: 'ada:b', expire: false }
ssh_authorized_keys: [ssh-ed25519 AAAA a]
write_files:
  - &file { path: /a/b, owner: 'ada:crew', permissions: 0640, encoding: b64, content: aGk= }
  - { <<: *file, path: /c, content: !!binary aGk=, encoding: text/plain, append: yes }
runcmd: [echo, [touch, 'a b', 1]]
mounts: [[sdb, /mnt, ext4, defaults, '0', '2']]
volumes: [{ mount: /srv, size: 50GB..2TiB }, { mount: /opt, wwn: '0x5000', filesystem: xfs }]
install: { serial: S1, wipe: today }
ntp: { servers: [192.0.2.123] }
";

const MIME: &str = "Content-Type: multipart/mixed; boundary=\"B\"\r\nMIME-Version: 1.0\r\n\r
--B\r\nContent-Type: text/cloud-config\r\nMerge-Type: list(prepend)\r\n\r\nruncmd: [a]\r
--B\r\nContent-Transfer-Encoding: base64\r\nContent-Disposition: attachment; filename=a\r\n\r\nIyEvYmluL3No\r
--B\r\nContent-Transfer-Encoding: quoted-printable\r\n\r\n#include=0Ahttp://a.test/b\r
--B\r\n\r\n## template: jinja\n#cloud-config\nhostname: {{ ds.meta_data['local_hostname'] }}\r
--B\r\n\r\n#cloud-config-archive\n- { type: text/cloud-boothook, content: a }\n- '#!/bin/sh'\r
--B--\r\n";

#[test]
fn cloud_config_in_any_wrapping() {
    kimg_fuzz::bytes(&[CLOUD_CONFIG, MIME], |bytes| UserData::parse(bytes).is_ok());
}

#[test]
fn a_node_config_that_is_read_is_written_back_the_same() {
    let settings = serde_json::json!({
        "name": "a", "control_plane": ["192.0.2.1", "b.test", "c"], "endpoint": "api.test:443",
        "ipv6": {}, "backup": { "every": "6h" }, "proxy": { "url": "http://p.test:1" },
        "registries": { "r.test": { "mirrors": ["https://m.test/v2/a"] } },
        "pools": { "p": { "labels": { "a.test/b": "c" }, "cloud_config": "hostname: a" } },
        "hosts": { "h": { "macs": ["52:54:00:00:00:01"], "install": { "size": "1TB.." } } },
    });
    let settings: Settings = serde_json::from_value(settings).unwrap();
    let secrets = Secrets::generate(OffsetDateTime::UNIX_EPOCH).unwrap();
    let roles = [Role::worker(&secrets), Role::control_plane(secrets)];
    let samples =
        roles.map(|role| user_data::render(&NodeConfig::new(settings.clone(), role)).unwrap());
    kimg_fuzz::bytes(&samples, |bytes| {
        let Some(config) = UserData::parse(bytes).ok().and_then(|it| it.kimg) else { return false };
        let again = UserData::parse(user_data::render(&config).unwrap().as_bytes()).unwrap();
        assert_eq!(again.kimg, Some(config));
        true
    });
}

#[test]
fn a_network_config_gives_only_sections_and_settings() {
    let samples = [
        include_str!("../../tests/cloud_init/version-1.yaml"),
        include_str!("../../tests/cloud_init/version-2.yaml"),
        include_str!("../../tests/cloud_init/openstack.json"),
    ];
    kimg_fuzz::bytes(&samples, |bytes| {
        let Ok(network) = Network::parse(bytes) else { return false };
        for line in network.networkd_files().values().flat_map(|text| text.lines()) {
            assert!(
                line.is_empty() || line.starts_with(['[', '#']) || line.contains('='),
                "{line}"
            );
            assert!(!line.contains(char::is_control) && !line.ends_with('\\'), "{line}");
        }
        true
    });
}

#[test]
fn certificates() {
    let authority = Authority::generate("a", ALWAYS.start).unwrap();
    kimg_fuzz::bytes(&[authority.certificate.der().unwrap()], |der| Facts::of(der).is_ok());
}

#[test]
fn placeholders() {
    let object = r#"{ "metadata": { "annotations": { "kimg/for-each": "${kimg.list}", "kimg/if": "${kimg.a}" } },
        "args": ["--${kimg.list}=${kimg.item}", "${kimg.a}"] }"#;
    let lookup =
        |name: &str| Ok(if name == "list" { vec![1, 2].into() } else { "${kimg.a}".into() });
    kimg_fuzz::text(&[object], |text| {
        serde_json::from_str(text).is_ok_and(|object| placeholder::expand(&object, &lookup).is_ok())
    });
}

#[test]
fn a_console_line_that_is_read_is_written_back_the_same() {
    kimg_fuzz::text(&["login: kimg: etcd: waiting: a quorum"], |line| {
        let Some(event) = Event::parse(line) else { return false };
        assert_eq!(Event::parse(&event.to_string()), Some(event));
        true
    });
}

#[test]
fn the_kernels_verity_argument() {
    let (verity, _) = Verity::over([1; 32], vec![[2; 32]; 300]);
    for data_blocks in [0, 1, u64::MAX] {
        assert!(Verity { data_blocks, ..verity }.to_string().parse::<Verity>().is_err());
    }
    kimg_fuzz::text(&[verity.to_string()], |text| {
        let Ok(verity) = text.parse::<Verity>() else { return false };
        assert!(!verity.leaves().is_empty());
        true
    });
}
