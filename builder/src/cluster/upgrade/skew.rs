//! Which versions may run beside which, and follow which.

use anyhow::{Result, ensure};
use kimg_firstboot::config::RoleName;
use kimg_firstboot::image::Description;
use semver::Version;

use crate::problem::Problem;

/// From an earlier 3.5, members that were once removed can come back in 3.6.
const LEAST_BEFORE_ETCD_3_6: Version = Version::new(3, 5, 32);

/// A node, with the image that it runs and the one that it will.
pub struct Move<'a> {
    pub node: String,
    pub role: RoleName,
    /// For an etcd member, the version that its data is in.
    pub data: Option<&'a str>,
    pub from: &'a Description,
    pub to: &'a Description,
}

pub fn version(image: &Description, component: &str) -> Option<Version> {
    Version::parse(image.versions.get(component)?).ok()
}

pub fn minor(image: &Description, component: &str) -> Option<u64> {
    version(image, component).map(|version| version.minor)
}

pub fn check(moves: &[Move]) -> Result<()> {
    let servers = || moves.iter().filter(|it| it.role == RoleName::ControlPlane);
    for it in moves {
        let (node, name) = (&it.node, &it.to.name);
        let refuse = |why: String, hint: &str| {
            Problem::new(format!("{node} cannot take {name}: {why}")).hint(hint)
        };
        ensure!(
            it.from.arch == it.to.arch,
            refuse(format!("it is {}", it.from.arch), "build for that")
        );
        for component in ["kubernetes", "etcd"] {
            let is_lost =
                version(it.from, component).is_some() && version(it.to, component).is_none();
            let why = format!("that image states no version of {component}");
            ensure!(!is_lost, refuse(why, "give it under [versions] in the recipe"));
        }
        if let Some(why) = etcd_objection(it) {
            return Err(refuse(why, "see \"Versions\" in docs/operations.md").into());
        }
        let Some(own) = minor(it.to, "kubernetes").filter(|_| it.role != RoleName::Etcd) else {
            continue;
        };
        for server in servers() {
            let [before, after] =
                [server.from, server.to].map(|it| minor(it, "kubernetes").unwrap_or(own));
            let (fits, theirs, hint) = match it.role {
                RoleName::ControlPlane => {
                    (own.abs_diff(before) <= 1, before, "go one minor version at a time")
                }
                _ if own > after => (false, after, "upgrade the control planes first"),
                _ => {
                    (after - own <= 3, after, "a worker may be at most three minor versions behind")
                }
            };
            let cause =
                format!("{node} would run Kubernetes 1.{own} beside 1.{theirs} on {}", server.node);
            ensure!(fits, Problem::new(cause).hint(hint));
        }
    }
    Ok(())
}

fn etcd_objection(it: &Move) -> Option<String> {
    let (data, from, to) = (it.data?, version(it.from, "etcd")?, version(it.to, "etcd")?);
    let data = Version::parse(data).unwrap_or(from.clone());
    if to.minor < data.minor {
        Some(format!("etcd {to} cannot read data that is in version {data}"))
    } else if to.minor > data.minor + 1 {
        Some(format!("etcd cannot go from {data} to {to} in one step"))
    } else {
        let is_early = to.minor == 6 && from < LEAST_BEFORE_ETCD_3_6;
        is_early.then(|| format!("etcd {from} must reach {LEAST_BEFORE_ETCD_3_6} before {to}"))
    }
}

/// etcd moves its data to a new minor version as soon as every member has that.
pub fn is_one_way<'a>(
    from: &Description,
    to: &Description,
    mut others: impl Iterator<Item = &'a Description>,
) -> bool {
    minor(to, "etcd") > minor(from, "etcd")
        && others.all(|it| minor(it, "etcd") >= minor(to, "etcd"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image(versions: &str) -> Description {
        let versions = ["kubernetes", "etcd"].into_iter().zip(versions.split(' '));
        Description {
            versions: versions.map(|(a, b)| (a.into(), b.into())).collect(),
            ..Default::default()
        }
    }

    #[test]
    fn only_supported_paths_are_taken() {
        for ([server, server_to], [worker, worker_to], data, objection) in [
            (["1.33.4 3.5.16", "1.34.3 3.5.33"], ["1.33.4", "1.34.3"], "3.5.0", ""),
            (["1.34.3 3.6.5", "1.33.4 3.5.33"], ["1.34.3", "1.33.4"], "3.5.0", ""),
            (["1.33.4 3.5.32", "1.33.4 3.6.5"], ["1.30.0", "1.30.0"], "3.5.0", ""),
            (["1.33.4", "1.35.0"], ["1.33.4", "1.33.4"], "", "1.35 beside 1.33"),
            (["1.33.4", "1.33.4"], ["1.33.4", "1.34.3"], "", "w would run Kubernetes 1.34"),
            (["1.34.3", "1.33.4"], ["1.34.3", "1.34.3"], "", "w would run Kubernetes 1.34"),
            (["1.33.4", "1.34.3"], ["1.30.0", "1.30.0"], "", "1.30 beside 1.34"),
            (["1.33.4 3.5.16", "1.33.4 3.6.5"], ["1.33.4", "1.33.4"], "3.5.0", "must reach 3.5.32"),
            (["1.33.4 3.6.5", "1.33.4 3.5.33"], ["1.33.4", "1.33.4"], "3.6.0", "cannot read data"),
            (["1.33.4 3.5.33", "1.33.4 3.7.0"], ["1.33.4", "1.33.4"], "3.5.0", "in one step"),
            (["1.33.4 3.5.33", "1.33.4"], ["1.33.4", "1.33.4"], "3.5.0", "no version of etcd"),
        ] {
            let [a, b, c, d] = [server, server_to, worker, worker_to].map(image);
            let outcome = check(&[
                Move {
                    node: "cp".into(),
                    role: RoleName::ControlPlane,
                    data: Some(data),
                    from: &a,
                    to: &b,
                },
                Move { node: "w".into(), role: RoleName::Worker, data: None, from: &c, to: &d },
            ]);
            let said = outcome.err().map(|it| it.to_string()).unwrap_or_default();
            assert!(
                said.contains(objection) && said.is_empty() == objection.is_empty(),
                "{server_to}: {said}"
            );
        }
    }

    #[test]
    fn only_the_last_member_to_reach_a_new_etcd_cannot_go_back() {
        let (old, new) = (image("1.33.4 3.5.33"), image("1.33.4 3.6.5"));
        assert!(
            is_one_way(&old, &new, [&new, &new].into_iter())
                && is_one_way(&old, &new, [].into_iter())
        );
        assert!(
            !is_one_way(&old, &new, [&new, &old].into_iter())
                && !is_one_way(&new, &new, [].into_iter())
        );
    }
}
