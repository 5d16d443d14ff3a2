//! The instance variables of `## template: jinja`.

use anyhow::{Context, Result, bail, ensure};

use super::Surroundings;

/// Fills in each `{{ variable }}`, and drops the template's own first line.
pub fn render(template: &str, surroundings: &dyn Surroundings) -> Result<String> {
    let lines = (1..).zip(template.split_inclusive('\n'));
    let lines = lines.filter(|(number, line)| *number > 1 || !line.starts_with("## "));
    let render =
        |(number, line)| fill(line, surroundings).with_context(|| format!("line {number}"));
    lines.map(render).collect()
}

fn fill(line: &str, surroundings: &dyn Surroundings) -> Result<String> {
    if line.contains("{%") || line.replace("${#", "").contains("{#") {
        bail!(VARIABLES_ONLY);
    }
    let mut pieces = line.split("{{");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (expression, rest) = piece.split_once("}}").context("a `{{` is not closed")?;
        let path = path_of(expression).context(VARIABLES_ONLY)?;
        let name = path.join(".");
        let value = surroundings.variable(&path);
        let value = value.with_context(|| format!("this platform has no variable `{name}`"))?;
        // The value lands in YAML or a script, where nothing would mark it as mere text.
        let is_plain = |c: char| c.is_alphanumeric() || "._-:/@+=%".contains(c);
        ensure!(value.chars().all(is_plain), "`{name}` holds a space, a quote or the like");
        text.extend([&*value, rest]);
    }
    Ok(text)
}

const VARIABLES_ONLY: &str =
    "of Jinja, only variables such as `{{ v1.instance_id }}` are supported";

/// The keys in `a.b['c']`.
fn path_of(expression: &str) -> Option<Vec<&str>> {
    let keys = expression.trim().split(['.', '[']).map(|key| key.trim_matches([']', '\'', '"']));
    let is_key = |key: &str| key.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    keys.map(|key| (!key.is_empty() && is_key(key)).then_some(key)).collect()
}
