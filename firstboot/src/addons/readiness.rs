//! Whether an object is doing what it is for.

use kimg_firstboot::addon::State;
use serde_json::Value;

const INERT: [&str; 9] = [
    "ClusterRole",
    "ClusterRoleBinding",
    "ConfigMap",
    "Namespace",
    "Role",
    "RoleBinding",
    "Secret",
    "Service",
    "ServiceAccount",
];

pub fn can_be_unready(object: &Value) -> bool {
    INERT.iter().all(|kind| object["kind"] != *kind)
}

/// Of an add-on so far, and of its object `name`.
pub fn worse(so_far: State, own: State, name: &str) -> State {
    match (so_far, own) {
        (State::Ready | State::Waiting(_), State::Failed(why)) => {
            State::Failed(format!("{name}: {why}"))
        }
        (State::Ready, State::Waiting(awaited)) => State::Waiting(format!("{name}: {awaited}")),
        (so_far, _) => so_far,
    }
}

pub fn of(live: &Value) -> State {
    let status = &live["status"];
    let condition =
        |kind: &str| status["conditions"].as_array()?.iter().find(|it| it["type"] == kind);
    let is = |kind, value: &str| condition(kind).filter(|it| it["status"] == value);
    let message = |condition: &Value| condition["message"].as_str().unwrap_or_default().to_owned();
    let count = |key: &str| status[key].as_u64().unwrap_or_default();
    let enough = |ready: u64, wanted: u64| match status["observedGeneration"]
        == live["metadata"]["generation"]
    {
        true if ready >= wanted => State::Ready,
        _ => State::Waiting(format!("its pods, of which {ready} of {wanted} are ready")),
    };
    let until = |kind| {
        is(kind, "True").map_or(State::Waiting(format!("it to be {kind}")), |_| State::Ready)
    };
    let replicas = live["spec"]["replicas"].as_u64().unwrap_or(1);
    match live["kind"].as_str().unwrap_or_default() {
        "CustomResourceDefinition" => until("Established"),
        "APIService" => until("Available"),
        "Job" => is("Failed", "True").map_or(until("Complete"), |it| State::Failed(message(it))),
        "Deployment" => {
            // Old pods that are still up count as available too.
            let old = count("replicas").saturating_sub(count("updatedReplicas"));
            let stuck = is("ReplicaFailure", "True").or(is("Progressing", "False"));
            match enough(count("availableReplicas").saturating_sub(old), replicas) {
                waiting @ State::Waiting(_) => {
                    stuck.map_or(waiting, |it| State::Failed(message(it)))
                }
                state => state,
            }
        }
        "StatefulSet" if live["spec"]["updateStrategy"]["type"] == "OnDelete" => {
            enough(count("readyReplicas"), replicas)
        }
        "StatefulSet" => enough(count("readyReplicas").min(count("updatedReplicas")), replicas),
        "DaemonSet" => {
            let is_paced = live["spec"]["updateStrategy"]["type"] == "OnDelete";
            let updated = if is_paced { u64::MAX } else { count("updatedNumberScheduled") };
            enough(count("numberReady").min(updated), count("desiredNumberScheduled"))
        }
        _ => is("Ready", "False")
            .map_or(State::Ready, |it| State::Waiting(format!("it to be Ready ({})", message(it)))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_deployment_is_ready_only_once_its_new_pods_are() {
        let is_ready = |seen: u8, [all, updated, available]: [u8; 3]| {
            let status = json!({ "observedGeneration": seen, "replicas": all, "updatedReplicas": updated, "availableReplicas": available });
            let live = json!({ "kind": "Deployment", "metadata": { "generation": 2 }, "spec": { "replicas": 1 }, "status": status });
            of(&live) == State::Ready
        };
        assert!(is_ready(2, [1, 1, 1]) && is_ready(2, [2, 1, 2]));
        assert!(!is_ready(1, [1, 1, 1]) && !is_ready(2, [2, 1, 1]) && !is_ready(2, [1, 1, 0]));
    }
}
