//! Reads maintainer scripts, for what they do on a first install.
//!
//! This is no shell. It knows debhelper's snippets and a few lines that cannot do anything else,
//! and reports the first line that it is unsure of.

use super::alternatives::Alternative;
use super::units::Scope;

#[derive(Default)]
pub struct Findings {
    pub units: Vec<(Scope, String)>,
    /// Names under /usr/lib/tmpfiles.d.
    pub tmpfiles: Vec<String>,
    /// Lines of tmpfiles.d(5).
    pub files: String,
    pub alternatives: Vec<Alternative>,
    pub unexplained: Option<String>,
}

/// Snippets that serve only upgrades, a running system, caches or another init, and the one whose
/// files are all applied anyway.
const IDLE_HELPERS: [&str; 15] = [
    "dh_icons",
    "dh_installdeb",
    "dh_installdebconf",
    "dh_installinfo",
    "dh_installinit",
    "dh_installinitramfs",
    "dh_installmenu",
    "dh_installmodules",
    "dh_installsysusers",
    "dh_installudev",
    "dh_makeshlibs",
    "dh_python3",
    "dh_runit",
    "dh_systemd_start",
    "dh_usrlocal",
];

struct Line {
    number: usize,
    text: String,
    words: Vec<String>,
}

impl Findings {
    /// `scripts` are names and texts.
    pub fn of(scripts: &[(&str, String)]) -> Self {
        let mut findings = Self::default();
        for (name, text) in scripts {
            let own = findings.read_snippets(text);
            let unsure = findings.read_own_lines(&own);
            let unsure = unsure.map(|line| format!("{name}, line {}: {}", line.number, line.text));
            findings.unexplained = findings.unexplained.or(unsure);
        }
        findings
    }

    /// Returns the lines that are not in a snippet that it knows.
    fn read_snippets(&mut self, script: &str) -> Vec<Line> {
        let (mut own, mut lines) = (Vec::new(), logical_lines(script).into_iter());
        while let Some(line) = lines.next() {
            match line.text.strip_prefix("# Automatically added by ") {
                Some(rest) => {
                    let is_end = |line: &Line| line.text.starts_with("# End automatically added");
                    let snippet: Vec<_> = lines.by_ref().take_while(|line| !is_end(line)).collect();
                    if !self.read_snippet(rest.split(['/', ':']).next().unwrap_or(rest), &snippet) {
                        own.extend(snippet);
                    }
                }
                None => own.push(line),
            }
        }
        own
    }

    fn read_snippet(&mut self, helper: &str, lines: &[Line]) -> bool {
        let calls = |program: &'static str| {
            let calls =
                lines.iter().filter(move |line| line.words.first().is_some_and(|it| it == program));
            calls.map(|line| line.words[1..].iter().map(String::as_str).collect::<Vec<_>>())
        };
        match helper {
            "dh_installsystemd" | "dh_installsystemduser" | "dh_systemd_enable" => {
                // With --no-enable, the snippet only renews links that an earlier install made.
                if !lines.iter().any(|line| line.text.contains("debian-installed")) {
                    self.units.extend(calls("deb-systemd-helper").filter_map(|call| {
                        match call[..] {
                            ["enable", unit, ..] => Some((Scope::System, unit.to_owned())),
                            ["--user", "enable", unit, ..] => Some((Scope::User, unit.to_owned())),
                            _ => None,
                        }
                    }));
                }
            }
            "dh_installtmpfiles" => {
                let names = calls("systemd-tmpfiles").flatten().filter(|it| it.ends_with(".conf"));
                self.tmpfiles.extend(names.map(str::to_owned));
            }
            "dh_ucf" => {
                for call in calls("ucf") {
                    let [source, path] = call[..] else { return false };
                    self.files += &format!("C {path} - - - - {source}\n");
                }
            }
            "dh_apparmor" => {
                let words = lines.iter().flat_map(|line| &line.words);
                let overrides = words.filter_map(|word| word.strip_prefix("LOCAL_APP_PROFILE="));
                self.files.extend(overrides.map(|path| format!("f {path}\n")));
            }
            _ => return IDLE_HELPERS.contains(&helper),
        }
        true
    }

    /// Returns the first line that it is unsure of.
    fn read_own_lines<'a>(&mut self, lines: &'a [Line]) -> Option<&'a Line> {
        // How many `if`s deep the lines are in one that only upgrades enter.
        let (mut unsure, mut in_upgrade) = (None, 0);
        for line in lines {
            let words: Vec<_> = line.words.iter().map(|word| word.trim_end_matches(';')).collect();
            match words[..] {
                ["if", ..] if in_upgrade > 0 || is_for_upgrades(&line.text) => {
                    in_upgrade += usize::from(!words.ends_with(&["fi"]));
                }
                ["fi", ..] if in_upgrade > 0 => in_upgrade -= 1,
                ["else" | "elif", ..] if in_upgrade == 1 => {
                    in_upgrade = 0;
                    unsure = unsure.or((!is_idle(&words)).then_some(line));
                }
                _ if in_upgrade > 0 => {}
                _ => match Alternative::parse(&words) {
                    Some(alternative) => self.alternatives.push(alternative),
                    None if is_idle(&words) && !hides_a_command(&line.text) => {}
                    None => unsure = unsure.or(Some(line)),
                },
            }
        }
        unsure
    }
}

fn is_for_upgrades(condition: &str) -> bool {
    let tests = ["-n \"$2\"", "\"$1\" = \"upgrade\"", "\"$1\" = upgrade"];
    let needs_old_version =
        condition.contains("\"$2\" lt-nl") || condition.contains("\"$2\" le-nl");
    (needs_old_version || tests.iter().any(|test| condition.contains(test)))
        && !["||", " -o ", "!", "else", "elif"].iter().any(|operator| condition.contains(operator))
}

fn hides_a_command(line: &str) -> bool {
    let line = line.replace("\\`", "");
    let chains = line.starts_with("echo") && line.trim_end_matches([';', ' ']).contains(';');
    !line.starts_with('#') && (chains || ["$(", "`", "&&"].iter().any(|it| line.contains(it)))
}

/// Whether a line only steers by the script's first argument, talks, or refreshes a cache.
fn is_idle(words: &[&str]) -> bool {
    let is_action =
        |word: &str| word.chars().all(|c| c.is_ascii_lowercase() || "-|*()".contains(c));
    let is_test = |word: &&str| {
        let actions = ["configure", "triggered", "install", "upgrade", "reconfigure"];
        ["[", "]", "=", "||", "-o", "$1", "then"].contains(word)
            || actions.contains(word)
            || word.starts_with("abort-")
    };
    match words {
        [] | ["" | ":" | "fi" | "then" | "else" | "esac" | "ldconfig" | "db_stop"] => true,
        ["set" | "exit" | "umask", _] | ["case", "$1" | "${1}" | "${1:-}", "in"] => true,
        [".", "/usr/share/debconf/confmodule"] => true,
        ["if" | "elif", tests @ ..] => tests.iter().all(is_test),
        ["echo", rest @ ..] => {
            rest.iter().all(|it| !it.contains(['>', '|']) || it.ends_with(">&2"))
        }
        [.., last] => last.ends_with(')') && words.iter().all(|word| is_action(word)),
    }
}

/// Joins lines that end in a backslash.
fn logical_lines(script: &str) -> Vec<Line> {
    let (mut lines, mut physical) = (Vec::new(), script.lines().zip(1..));
    while let Some((first, number)) = physical.next() {
        let mut text = first.trim().to_owned();
        while !text.starts_with('#') && text.ends_with('\\') {
            text.pop();
            text += physical.next().map_or("", |(next, _)| next.trim());
        }
        let words = shlex::split(&text).unwrap_or_else(|| vec![text.clone()]);
        lines.push(Line { number, text, words });
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(script: &str) -> Findings {
        Findings::of(&[("postinst", script.to_owned())])
    }

    #[test]
    fn steering_upgrades_and_alternatives_need_no_waiver() {
        let findings = read(
            r#"#!/bin/sh
            set -e
            case "$1" in
                configure|abort-upgrade)
                    update-alternatives --install /usr/bin/pager pager /usr/bin/less 77 \
                        --slave /a a /b
                    if dpkg --compare-versions "$2" lt-nl 2.0; then
                        if [ -e /old ]; then rm /old; fi
                        rm /older
                    fi
                    ;;
                *) 
                    echo "unknown: $1" >&2
                    ;;
            esac"#,
        );
        assert_eq!((findings.unexplained, findings.alternatives.len()), (None, 1));
    }

    #[test]
    fn anything_else_is_reported_with_its_line() {
        for line in [
            "touch /etc/flag",
            "echo on > /etc/flag",
            "echo $(touch /etc/flag)",
            "echo `touch /etc/flag`",
            "echo making && useradd zz",
            "echo making; useradd zz",
            "if [ -n \"$2\" ]; then :; else mkdir /zz; fi",
            "if [ -e /etc/flag ]; then",
            "update-alternatives --install /usr/bin/$x $x /usr/bin/y 1",
        ] {
            let script = format!("if [ -n \"$2\" ]; then\nrm /old\nelse\n{line}\nfi");
            assert_eq!(read(&script).unexplained, Some(format!("postinst, line 4: {line}")));
        }
    }
}
