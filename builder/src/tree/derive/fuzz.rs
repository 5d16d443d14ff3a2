//! Damaged inputs for what reads packages' scripts and their effects.

use super::*;
use crate::tree::Supplier;

#[test]
fn maintainer_scripts() {
    let script = r#"set -e
        if [ -n "$2" ]; then
            if [ -e /old ]; then rm /old; fi
        else
            update-alternatives --install /a a /b 77 \
                --slave /c c /b
        fi
        # Automatically added by dh_installsystemd/13
        deb-systemd-helper --user enable 'a.service' >/dev/null || true
        # End automatically added section
        # Automatically added by dh_ucf/13
        ucf "/b" "/etc/b"
        # End automatically added section"#;
    kimg_fuzz::text(&[script], |script| {
        let (findings, mut tree) = (Findings::of(&[("postinst", script.into())]), Tree::default());
        tree.put_derived("/b", Inode::file("").unwrap(), "test").unwrap();
        alternatives::install(&mut tree, findings.alternatives.iter()).is_ok()
            && findings.unexplained.is_none()
    });
}

#[test]
fn tmpfiles_lines() {
    let lines = "d /a/b :0750 root 4 -\nf+ /a/c 644 - - - a\\nb\nL+ /a/b - - - - ../d\nC /e - - - - /a/c\nz /e ~2755";
    kimg_fuzz::text(&[lines], |lines| {
        let mut tree = Tree::default();
        let outcome =
            tmpfiles::apply(&mut tree, &Accounts::default(), lines, &Supplier::derived("test"));
        assert!(tree.iter().all(|(_, node)| node.inode.mode <= 0o7777));
        outcome.is_ok()
    });
}

#[test]
fn a_mode_has_twelve_bits() {
    let (tree, by) = (&mut Tree::default(), &Supplier::derived("test"));
    assert!(tmpfiles::apply(tree, &Accounts::default(), "f /a 64255", by).is_err());
}

#[test]
fn names_that_would_spoil_a_line_of_etc_group_are_refused() {
    for line in ["m a 120:", "m a,root b", "g a:b -", "u a 120:#b"] {
        assert!(sysusers::apply(&mut Tree::default(), [line].into_iter(), &[]).is_err(), "{line}");
    }
}

#[test]
fn accounts_that_are_written_can_be_read() {
    kimg_fuzz::text(&["u a 120:b \"An a\" /srv/a /bin/sh\ng b -\nm a c"], |lines| {
        let mut tree = Tree::default();
        let Ok(written) = sysusers::apply(&mut tree, [lines].into_iter(), &[]) else {
            return false;
        };
        let read = Accounts::read(&tree).unwrap();
        assert_eq!(
            (read.users.len(), read.groups.len()),
            (written.users.len(), written.groups.len())
        );
        true
    });
}
