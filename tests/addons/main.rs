//! Add-ons and fleets. Most of these tests need root.

mod charts;
mod fleet;
mod recipes;

use kimg_tests::node::Node;

#[track_caller]
fn await_output(cluster: &Node, kubectl: &str, expected: &str) {
    cluster.eventually(|| {
        let said = kimg_tests::attempt(&mut cluster.kubectl_command(kubectl));
        let status = || cluster.operate("status").unwrap_or_else(|error| error);
        (said.as_deref() == Ok(expected))
            .then_some(())
            .ok_or_else(|| format!("{said:?}\n{}", status()))
    });
}
