//! The cluster file. Its meaning is a [`Settings`], which holds no secret.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
pub use kimg_firstboot::config::Settings;
use toml::de::DeTable;

use super::fleet::{Fleet, is_fleet};
use crate::problem::{Document, Place, Problem};
use crate::toml_file;

pub fn read(path: &Path) -> Result<Settings> {
    let document = toml_file::read(path)?;
    let cause = format!("{} is a fleet's file", path.display());
    ensure!(!is_fleet(&document), Problem::new(cause).hint("give one of its clusters' files"));
    let own = parse(&document)?;
    Ok(Fleet::around(path, &own)?.map_or(own, |(fleet, position)| fleet.settings(position)))
}

pub fn parse(document: &Arc<Document>) -> Result<Settings, Problem> {
    let settings: Settings = toml_file::parse(document)?;
    settings.check().map_err(|invalid| {
        let span = span_of(&document.text, &invalid.path).unwrap_or_default();
        let place = Place { document: document.clone(), span };
        Problem::new(invalid.cause).at(&place).hint(invalid.hint)
    })?;
    Ok(settings)
}

fn span_of(text: &str, path: &[String]) -> Option<Range<usize>> {
    let root = DeTable::parse(text).ok()?;
    let (last, tables) = path.split_last()?;
    let mut table = root.get_ref();
    for key in tables {
        table = table.get(key.as_str())?.get_ref().as_table()?;
    }
    Some(table.get(last.as_str())?.span())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::render;

    fn parse_text(control_plane: &str, rest: &str) -> Result<Settings, String> {
        let text = format!("name = 'prod'\ncontrol_plane = [{control_plane}]\n{rest}\n");
        parse(&Arc::new(Document { name: "c.toml".into(), text })).map_err(|p| render(&p.into()))
    }

    #[test]
    fn equal_meaning_is_equal() {
        let plain = parse_text("'cp.example'", "flags.kubelet.v = '2'").unwrap();
        let spelled_out = "pod_range = '10.244.0.0/16'\netcd = []\n[flags.kubelet]\nv = 2";
        assert_eq!(parse_text("'CP.example'", spelled_out).unwrap(), plain);
    }

    #[test]
    fn mistakes_get_a_place_a_cause_and_a_next_step() {
        let one = "'192.0.2.1'";
        for (control_plane, rest, line, expected) in [
            ("", "", 2, "three or five control planes, not 0"),
            ("'a', 'b'", "", 2, "three or five control planes, not 2"),
            ("'a', 'b', 'A'", "", 2, "a is listed twice"),
            (one, "etcd = ['a', 'b']", 3, "three or five etcd nodes, not 2"),
            (one, "etcd = ['192.0.2.1']", 3, "192.0.2.1 is listed twice"),
            (one, "floating_address = '192.0.2.1'", 3, "192.0.2.1 is listed twice"),
            (one, "floating_address = '10.244.0.9'", 3, "is in pod_range"),
            (one, "[ipv6]\npod_range = 'fd00::/32'", 4, "between /48 and /64"),
            (one, "annotations.'a b' = ''", 3, "would refuse the key `a b`"),
            (one, "registries.'https://a' = {}", 3, "not a registry's host"),
            (one, "registries.a.mirrors = ['a:5000']", 3, "a mirror is a URL"),
            (one, "registries.a = { username = 'b' }", 3, "half a login"),
            (one, "registries.a.ca = '/etc/ca.pem'", 3, "not a certificate"),
            (one, "proxy.url = 'proxy:3128'", 3, "not a proxy's URL"),
            (one, "pools.gpu.labels.a = 'b,c=d'", 3, "would refuse `a=b,c=d`"),
            (one, "pools.gpu.labels.'node-role.kubernetes.io/gpu' = ''", 3, "may not give itself"),
            ("'192.0.2.300'", "", 2, "neither an IPv4 address nor a DNS name"),
            ("'127.0.0.1'", "", 2, "cannot reach 127.0.0.1"),
            ("'10.100.0.5'", "", 2, "is in service_range"),
            (one, "[pools.control_plane]", 3, "like `control-plane`"),
            (one, "[jobs]\na.image = ''\nA.image = ''", 3, "is there twice"),
            (one, "pod_rang = '10.0.0.0/16'", 3, "did you mean `pod_range`?"),
            (one, "pod_range = '10.96.0.0/16'", 3, "overlaps service_range"),
            (one, "pod_range = '10.0.0.1/16'", 3, "within 10.0.0.0/16"),
            (one, "service_range = '10.0.0.0/30'", 3, "between /12 and /28"),
            (one, "[flags.kubelt]", 3, "did you mean `kubelet`?"),
            (one, "[flags.kubelet]\n--v = 2", 4, "without its dashes"),
            (one, "flags.etcd.data-dir = '/srv'", 3, "relies on etcd's `data-dir`"),
            (one, "[flags.kubelet]\nv = [2]", 4, "must be text"),
        ] {
            let error = parse_text(control_plane, rest).unwrap_err();
            for part in [&format!("c.toml:{line}:"), expected, "hint: "] {
                assert!(error.contains(part), "no {part:?} in:\n{error}");
            }
        }
    }
}
