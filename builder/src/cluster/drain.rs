//! Moves pods off a node, as far as their disruption budgets allow.

use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::session::Session;

/// Tells kimg's cordon from the operator's, also to a later run.
const MARK: &str = "kimg/cordoned";

pub fn path_of(node: &str) -> String {
    format!("/api/v1/nodes/{node}")
}

pub fn nodes(session: &Session) -> Result<Vec<Value>> {
    session.list("/api/v1/nodes?")
}

pub fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

pub fn is_marked(node: &Value) -> bool {
    !node["metadata"]["annotations"][MARK].is_null()
}

fn set_cordon(session: &Session, node: &str, is_wanted: bool) -> Result<()> {
    let Some(object) = session.object("GET", &path_of(node), Value::Null)? else { return Ok(()) };
    let is_due =
        if is_wanted { object["spec"]["unschedulable"] != true } else { is_marked(&object) };
    if is_due {
        let metadata = json!({ "annotations": { MARK: is_wanted.then_some("true") } });
        let patch = json!({ "metadata": metadata, "spec": { "unschedulable": is_wanted } });
        session.object("PATCH", &path_of(node), patch)?;
    }
    Ok(())
}

/// Unless it was cordoned before kimg came.
pub fn uncordon(session: &Session, node: &str) -> Result<()> {
    set_cordon(session, node, false)
}

/// Nothing would make a pod again that has no controller. It stays, and starts again with its node.
fn must_go(pod: &Value) -> bool {
    let mut owners = pod["metadata"]["ownerReferences"].as_array().into_iter().flatten();
    let controller = owners.find(|owner| owner["controller"] == true);
    controller.is_some_and(|it| it["kind"] != "DaemonSet" && it["kind"] != "Node")
        && !["Succeeded", "Failed"].iter().any(|phase| pod["status"]["phase"] == *phase)
}

pub fn drain(session: &Session, node: &str, limit: Duration) -> Result<()> {
    set_cordon(session, node, true)?;
    session.wait(node, limit, || {
        let mut awaited = None;
        let pods = session.list(&format!("/api/v1/pods?fieldSelector=spec.nodeName={node}"))?;
        for pod in pods.iter().filter(|pod| must_go(pod)) {
            let (name, namespace) =
                (name_of(pod), pod["metadata"]["namespace"].as_str().unwrap_or_default());
            awaited.get_or_insert(format!("the pod {namespace}/{name} to end"));
            if !pod["metadata"]["deletionTimestamp"].is_null() {
                continue;
            }
            let eviction = json!({
                "apiVersion": "policy/v1",
                "kind": "Eviction",
                "metadata": { "name": name },
                "deleteOptions": { "preconditions": { "uid": pod["metadata"]["uid"] } },
            });
            match session.api(
                "POST",
                &format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction"),
                eviction,
            )? {
                (200..300 | 404 | 409, _) => {}
                (429, _) => {
                    awaited = Some(format!("a disruption budget to let {namespace}/{name} go"))
                }
                (_, refusal) => bail!("cannot evict {namespace}/{name}: {}", refusal["message"]),
            }
        }
        Ok(awaited.map_or(Ok(()), Err))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pods_that_come_back_elsewhere_are_evicted() {
        let pod = |kind: &str, phase: &str| {
            let owners = json!([{ "kind": kind, "controller": !kind.is_empty() }]);
            must_go(
                &json!({ "metadata": { "ownerReferences": owners }, "status": { "phase": phase } }),
            )
        };
        assert!(pod("ReplicaSet", "Running") && pod("Job", "Pending"));
        assert!(!pod("Job", "Succeeded") && !pod("DaemonSet", "Running") && !pod("", "Running"));
    }
}
