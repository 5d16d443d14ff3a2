//! Fills in `${name}`.

use std::collections::BTreeMap;
use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Located;
use crate::problem::{Document, Place, Problem, nearest};

pub type Vars = BTreeMap<String, Located<String>>;

const MAX_DEPTH: usize = 4;
const MAX_VARS: usize = 1000;
const MAX_LEN: usize = 4096;

/// Keys that hold another language, whose own `${…}` must survive, and the two that are read
/// before any variable is known.
const VERBATIM: [&str; 8] =
    ["text", "run", "entrypoint", "cmd", "env", "scripts", "extends", "vars"];

pub fn fill(table: &mut DeTable, vars: &Vars, document: &Arc<Document>) -> Result<(), Problem> {
    let values = table.iter_mut().filter(|(key, _)| !VERBATIM.contains(&key.get_ref().as_ref()));
    values.into_iter().try_for_each(|(_, value)| fill_value(value, vars, document))
}

fn fill_value(
    value: &mut Spanned<DeValue>,
    vars: &Vars,
    document: &Arc<Document>,
) -> Result<(), Problem> {
    let span = value.span();
    match value.get_mut() {
        DeValue::String(text) => {
            let place = Place { document: document.clone(), span };
            *text = expand(text, vars, MAX_DEPTH, &mut (MAX_LEN + text.len()))
                .map_err(|problem| problem.at(&place))?
                .into();
            Ok(())
        }
        DeValue::Array(items) => items.iter_mut().try_for_each(|it| fill_value(it, vars, document)),
        DeValue::Table(table) => fill(table, vars, document),
        _ => Ok(()),
    }
}

/// Variables may refer to others, `depth` deep. Each use of one takes its length from `room`.
fn expand(mut text: &str, vars: &Vars, depth: usize, room: &mut usize) -> Result<String, Problem> {
    let mut expanded = String::new();
    while let Some((before, rest)) = text.split_once("${") {
        // Control planes fill in the one, and `$${` stands for `${`.
        if rest.starts_with("kimg.") || before.ends_with('$') {
            expanded.extend([before.strip_suffix('$').unwrap_or(before), "${"]);
            text = rest;
            continue;
        }
        let (name, after) = rest
            .split_once('}')
            .ok_or_else(|| Problem::new("`${` is never closed").hint("add the `}`"))?;
        let value = vars.get(name.trim()).ok_or_else(|| {
            let hint = match nearest(name, vars.keys().map(String::as_str)) {
                Some(likely) => format!("did you mean `${{{likely}}}`?"),
                None => "set it under [vars], or write `$${` for a plain `${`".to_owned(),
            };
            Problem::new(format!("no variable is named `{name}`")).hint(hint)
        })?;
        if depth == 0 || value.len() >= *room {
            let cause = format!("`{name}` refers to itself, or grows past {MAX_LEN} bytes");
            return Err(Problem::new(cause).hint("write its value out"));
        }
        *room -= value.len() + 1;
        expanded.extend([before, &expand(value, vars, depth - 1, room)?]);
        text = after;
    }
    Ok(expanded + text)
}

/// Setting `kubernets` must not quietly leave `kubernetes` as it was.
pub fn check_spelling(vars: &Vars, is_used: impl Fn(&str) -> bool) -> Result<(), Problem> {
    if let Some(value) = vars.values().nth(MAX_VARS) {
        return Err(value
            .problem(format!("there are over {MAX_VARS} variables"))
            .hint("write some out"));
    }
    let (used, unused): (Vec<_>, Vec<_>) = vars.keys().partition(|name| is_used(name));
    for name in unused {
        let is_close = |other: &&&String| {
            strsim::normalized_damerau_levenshtein(&name.to_lowercase(), &other.to_lowercase())
                >= 0.8
        };
        if let Some(likely) = used.iter().find(is_close) {
            let problem = Problem::new(format!("no recipe uses the variable `{name}`"));
            return Err(problem.at(&vars[name].place).hint(format!("did you mean `{likely}`?")));
        }
    }
    Ok(())
}
