//! Which add-ons are on, and what their objects are in this cluster.

use anyhow::{Context, Result, bail, ensure};
use kimg_firstboot::addon::{Addon, OWN_API, objects_path, placeholder};
use kimg_firstboot::config::{AddonChoice, Cni, DnsName, Job};
use serde_json::{Value, json};

use super::Stage;
use crate::api::Api;
use crate::cni::kube_router;
use crate::node::Node;
use crate::{host, system};

const FORWARD: &str = "forward . /etc/resolv.conf";

pub struct Chosen {
    pub addon: Addon,
    source: Source,
}

enum Source {
    Image,
    /// The cluster file asks for this object.
    Settings(Value),
    /// The cluster file names it, and the image lacks it.
    Missing,
}

fn is_on(node: &Node, addon: &Addon) -> bool {
    let choice = node.config.cluster.addons.get(&addon.name).and_then(|it| it.enabled);
    let has_network = match node.cni() {
        _ if !addon.is_network => true,
        Cni::KubeRouter => addon.name == kube_router::IMAGE,
        Cni::Addon => addon.name != kube_router::IMAGE,
        Cni::Bridge | Cni::None => false,
    };
    let has_images = addon.needs_images.iter().all(|name| node.images.called(name).is_some());
    // Pruning it would cut off every pod.
    let is_wanted = choice.unwrap_or(addon.is_enabled) || addon.is_network && addon.is_enabled;
    has_network && has_images && is_wanted
}

pub fn of_stage(node: &Node, stage: Stage) -> Vec<Chosen> {
    let (cluster, baked) = (&node.config.cluster, &node.addons.addons);
    let own =
        baked.iter().filter(|it| it.is_network == (stage == Stage::Network) && is_on(node, it));
    let mut chosen: Vec<_> =
        own.map(|it| Chosen { addon: it.clone(), source: Source::Image }).collect();
    if stage == Stage::Network {
        return chosen;
    }
    let mut add = |name: String, namespace: &Option<DnsName>, after: &[String], source| {
        let namespace = namespace.as_ref().map_or("default", DnsName::as_str).into();
        chosen.push(Chosen {
            addon: Addon { name, namespace, after: after.into(), ..Addon::default() },
            source,
        });
    };
    for (name, choice) in &cluster.addons {
        if choice.enabled.unwrap_or(!choice.with.is_empty())
            && baked.iter().all(|it| it.name != *name)
        {
            add(name.clone(), &None, &[], Source::Missing);
        }
    }
    for (name, secret) in &cluster.secrets {
        let object = json!({ "apiVersion": OWN_API, "kind": "Certificate", "metadata": { "name": name }, "spec": secret });
        add(format!("secrets.{name}"), &secret.namespace, &[], Source::Settings(object));
    }
    for (name, job) in &cluster.jobs {
        add(
            format!("jobs.{name}"),
            &job.namespace,
            &job.after,
            Source::Settings(job_object(name, job)),
        );
    }
    chosen
}

fn job_object(name: &DnsName, job: &Job) -> Value {
    // The kubelet would take `$(NAME)` for a variable.
    let command: Vec<_> = job.command.iter().map(|word| word.replace('$', "$$")).collect();
    let mounts = Vec::from_iter(
        job.secret.iter().map(|_| json!({ "name": "secret", "mountPath": "/secret" })),
    );
    let volumes =
        job.secret.iter().map(|it| json!({ "name": "secret", "secret": { "secretName": it } }));
    let pod = json!({
        "restartPolicy": "OnFailure",
        "automountServiceAccountToken": false,
        "nodeSelector": { "kubernetes.io/os": "linux" },
        "containers": [{ "name": "job", "image": job.image, "command": command, "volumeMounts": mounts }],
        "volumes": Vec::from_iter(volumes),
    });
    let metadata = json!({ "name": name, "annotations": { "kimg/once": "" } });
    json!({ "apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": { "template": { "spec": pod } } })
}

impl Chosen {
    pub fn objects(&self, api: &Api, node: &Node) -> Result<Vec<Value>> {
        let Addon { name, parameters, .. } = &self.addon;
        let templates: Vec<Value> = match &self.source {
            Source::Image => {
                system::load(&objects_path(name))?.context("its objects are missing")?
            }
            Source::Settings(object) => return Ok(vec![object.clone()]),
            Source::Missing => bail!("the image has no add-on of that name"),
        };
        let choice = node.config.cluster.addons.get(name).cloned().unwrap_or_default();
        for (key, value) in &choice.with {
            let wanted =
                parameters.get(key).with_context(|| format!("it has no parameter `{key}`"))?.r#type;
            ensure!(wanted.admits(value), "its parameter `{key}` must be {}", wanted.described());
        }
        let built_in = |key: &str| built_in(api, node, &self.addon, &choice, key);
        let lookup = |key: &str| match (choice.with.get(key), parameters.get(key)) {
            (Some(given), _) => Ok(given.clone()),
            (None, Some(parameter)) => {
                let unset =
                    || format!("give `{key}` under [addons.{name}.with] in the cluster file");
                placeholder::fill(parameter.default.as_ref().with_context(unset)?, &built_in)
            }
            (None, None) => built_in(key),
        };
        let expanded = templates.iter().map(|object| placeholder::expand(object, &lookup));
        Ok(expanded.collect::<Result<Vec<_>>>()?.concat())
    }
}

fn built_in(
    api: &Api,
    node: &Node,
    addon: &Addon,
    choice: &AddonChoice,
    key: &str,
) -> Result<Value> {
    let cluster = &node.config.cluster;
    let or_own = |names: &[DnsName]| {
        if names.is_empty() { vec![cluster.name.clone()] } else { names.into() }
    };
    let fleet = or_own(&cluster.fleet_members);
    let has_it = |name: &&DnsName| {
        **name == cluster.name || *choice.in_fleet.get(*name).unwrap_or(&addon.is_enabled)
    };
    let peers: Vec<_> = fleet.iter().filter(has_it).collect();
    Ok(match key {
        "api_host" => json!(cluster.endpoint().host),
        "api_port" => json!(cluster.endpoint().port),
        "cluster" => json!(cluster.name),
        "dns_domain" => json!(cluster.dns_domain),
        "dns_forward" => json!(if forwards(api)? { FORWARD } else { "" }),
        "dns_replicas" => json!(if node.is_alone() { 1 } else { 2 }),
        "dns_service" => json!(cluster.dns_service()),
        "fleet" => json!(fleet),
        "is_first" => json!(peers.first() == Some(&&cluster.name)),
        "kube_router_flags" => json!(kube_router::flags(node)),
        "peers" => json!(peers),
        "pod_range" => json!(cluster.pod_range),
        "service_range" => json!(cluster.service_range),
        _ => {
            json!(node.baked(
                key.strip_prefix("image.").with_context(|| format!("`{key}` has no value"))?
            )?)
        }
    })
}

/// CoreDNS exits if it is told to forward and finds no server to forward to. Yet one control plane
/// that has lost its own must not take forwarding from the whole cluster.
fn forwards(api: &Api) -> Result<bool> {
    let present = || api.get("/api/v1/namespaces/kube-system/configmaps/coredns");
    Ok(host::resolver::has_upstream()?
        || present()?.is_some_and(|it| it["data"].to_string().contains(FORWARD)))
}
