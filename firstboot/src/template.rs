//! The image's configuration files and manifests, with `${name}` where a node's values go.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

pub type Values = BTreeMap<&'static str, String>;

/// Values may hold no character that means something in YAML, TOML or JSON text, so none needs
/// escaping.
pub fn fill(template: &str, values: &Values) -> Result<String> {
    let mut pieces = template.split("${");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (name, rest) = piece.split_once('}').context("a `${` is not closed")?;
        let value = values.get(name).with_context(|| format!("`${{{name}}}` has no value"))?;
        let is_plain = |c: char| c.is_ascii_alphanumeric() || " ./:@_-".contains(c);
        ensure!(value.chars().all(is_plain), "{value:?} cannot stand for `${{{name}}}`");
        text.extend([value, rest]);
    }
    Ok(text)
}

/// Fills in the template for the file at `path`.
pub fn render(path: &str, values: &Values) -> Result<String> {
    let path = format!("/usr/lib/kimg/templates{path}");
    fill(&fs_err::read_to_string(&path)?, values).context(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_and_plain_values_are_filled_in() {
        let values = Values::from([("a", "192.0.2.0/24".into()), ("b", "x\"\ny: z".into())]);
        assert_eq!(fill("{$a ${a}}", &values).unwrap(), "{$a 192.0.2.0/24}");
        for template in ["${b}", "${c}", "${a"] {
            assert!(fill(template, &values).is_err(), "{template}");
        }
    }
}
