//! Writes the shared PAM stacks from the packages' profiles, as `pam-auth-update` does.

use std::cmp::Reverse;

use anyhow::{Context, Result};
use deb822_fast::Paragraph;

use crate::tree::{Inode, Tree};

/// Each file's name after `common-`, its templates' placeholder, and its profiles' field.
const STACKS: [(&str, &str, &str); 5] = [
    ("auth", "auth", "Auth"),
    ("account", "account", "Account"),
    ("password", "password", "Password"),
    ("session", "session", "Session"),
    ("session-noninteractive", "session_nonint", "Session"),
];

pub fn configure(tree: &mut Tree) -> Result<()> {
    let mut profiles = Vec::new();
    for (path, _) in tree.children("/usr/share/pam-configs") {
        let text = tree.text(path)?.unwrap_or_default();
        profiles.push(text.parse::<Paragraph>().with_context(|| path.to_string())?);
    }
    profiles.retain(|profile| profile.get("Default") == Some("yes"));
    profiles
        .sort_by_key(|it| Reverse(it.get("Priority").and_then(|text| text.parse::<i32>().ok())));

    for (name, placeholder, field) in STACKS {
        let Some(mut text) = tree.text(&format!("/usr/share/pam/common-{name}"))? else { continue };
        for block in ["Primary", "Additional"] {
            let chosen = profiles.iter().filter(|profile| {
                let needs_a_person = profile.get("Session-Interactive-Only") == Some("yes");
                profile.get(&format!("{field}-Type")) == Some(block)
                    && !(needs_a_person && name == "session-noninteractive")
            });
            let placeholder = format!("${placeholder}_{}\n", block.to_lowercase());
            text = text.replace(&placeholder, &stack(chosen, field, block == "Primary"));
        }
        tree.put_default(&format!("/etc/pam.d/common-{name}"), Inode::file(text)?, "PAM stack")?;
    }
    Ok(())
}

fn stack<'a>(
    profiles: impl Iterator<Item = &'a Paragraph>,
    field: &str,
    is_primary: bool,
) -> String {
    let forms = profiles.enumerate().filter_map(|(position, profile)| {
        let initial = profile.get(&format!("{field}-Initial")).filter(|_| position == 0);
        initial.or(profile.get(field))
    });
    let mut modules: Vec<_> = forms.flat_map(str::lines).map(str::trim).collect();
    modules.retain(|module| !module.is_empty());
    if modules.is_empty() && is_primary {
        modules.push("[default=1]\tpam_permit.so");
    }
    let line = |(position, module): (usize, &&str)| {
        // `end` jumps over the rest of the block, and over the denial that follows the primary one.
        let jump = modules.len() - position - usize::from(!is_primary);
        let jump = if jump == 0 { "=ok".to_owned() } else { format!("={jump}") };
        format!("{}\t{}\n", field.to_lowercase(), module.replace("=end", &jump))
    };
    modules.iter().enumerate().map(line).collect()
}
