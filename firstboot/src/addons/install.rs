//! Applies an add-on's objects.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kimg_firstboot::addon::{OWN_API, State, title};
use serde_json::{Value, json};

use super::choose::Chosen;
use super::discovery::Discovery;
use super::ledger::Ledger;
use super::{pods, prune, readiness, secrets};
use crate::api::Api;
use crate::node::Node;

const NAMESPACES: &str = "/api/v1/namespaces";

pub struct Installer<'a> {
    pub(super) api: &'a Api,
    pub(super) node: &'a Node<'a>,
    pub(super) ledger: Ledger<'a>,
    discovery: Discovery,
    /// The paths of each add-on whose objects are all in place, with whether each may be pruned.
    pub(super) whole: BTreeMap<String, BTreeMap<String, bool>>,
}

pub fn annotation<'a>(object: &'a Value, key: &str) -> &'a Value {
    &object["metadata"]["annotations"][key]
}

impl<'a> Installer<'a> {
    pub fn new(api: &'a Api, node: &'a Node, ledger: Ledger<'a>) -> Self {
        Self { api, node, ledger, discovery: Discovery::default(), whole: BTreeMap::new() }
    }

    /// Also gives whether all its objects are in place. Unless it `is_due`, they are only looked at.
    pub fn install(
        &mut self,
        chosen: &Chosen,
        is_due: bool,
        blocker: Option<&String>,
    ) -> Result<(State, bool)> {
        let (addon, mut paths) = (&chosen.addon, BTreeMap::new());
        let mut objects = chosen.objects(self.api, self.node)?;
        // Certificates are renewed whatever else it waits for.
        objects.retain(|object| blocker.is_none() || object["apiVersion"] == OWN_API);
        if is_due && self.api.get(&format!("{NAMESPACES}/{}", addon.namespace))?.is_none() {
            self.api.create(NAMESPACES, &json!({ "metadata": { "name": addon.namespace } }))?;
        }
        let (mut state, mut is_whole) = (State::Ready, blocker.is_none());
        let mut failure = None;
        for mut object in objects {
            let name = title(&object);
            match self.place(&mut object, chosen, is_due).context(name.clone()) {
                Ok(Some((path, own))) => {
                    paths.insert(path, prune::is_allowed(&object));
                    state = readiness::worse(state, own, &name);
                }
                Ok(None) => {
                    (state, is_whole) =
                        (State::Waiting(format!("{name}: its kind to be defined")), false);
                    break;
                }
                Err(error) => {
                    failure = Some(error);
                    break;
                }
            }
        }
        let mut recorded =
            self.ledger.inventory().find(|(name, _)| *name == addon.name).unwrap_or_default().1;
        recorded.extend(
            paths.iter().filter(|(_, is_prunable)| **is_prunable).map(|(path, _)| path.clone()),
        );
        self.ledger.record(&addon.name, &recorded)?;
        failure.map_or(Ok(()), Err)?;
        if is_whole {
            self.whole.insert(addon.name.clone(), paths);
        }
        Ok((blocker.map_or(state, |name| State::Waiting(format!("the add-on {name}"))), is_whole))
    }

    /// Gives its path and how it is doing, or `None` if its kind is not defined yet.
    fn place(
        &mut self,
        object: &mut Value,
        chosen: &Chosen,
        is_due: bool,
    ) -> Result<Option<(String, State)>> {
        let order = (object["apiVersion"] == OWN_API).then(|| object["spec"].take());
        if order.is_some() {
            *object = json!({ "apiVersion": "v1", "kind": "Secret", "metadata": object["metadata"].take() });
        }
        let Some(path) = self.discovery.place(self.api, object, &chosen.addon.namespace)? else {
            return Ok(None);
        };
        let is_paced = chosen.addon.is_network && object["kind"] == "DaemonSet";
        if is_paced {
            object["spec"]["updateStrategy"] = json!({ "type": "OnDelete" });
        }
        let state = if let Some(order) = order {
            if secrets::fill(object, order, self.api.get(&path)?.as_ref(), self.node)? {
                self.apply(&path, object)?;
            }
            State::Ready
        } else if object["kind"] == "Job" {
            self.run_job(&path, object)?
        } else if is_due || readiness::can_be_unready(object) {
            let present = if is_due { None } else { self.api.get(&path)? };
            let live = present.map_or_else(|| self.apply(&path, object), Ok)?;
            match readiness::of(&live) {
                state if is_paced => {
                    pods::replace_next(self.api, self.node, &live)?.unwrap_or(state)
                }
                state => state,
            }
        } else {
            State::Ready
        };
        Ok(Some((path, state)))
    }

    pub(super) fn apply(&self, path: &str, object: &mut Value) -> Result<Value> {
        let annotations =
            object.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut);
        let replicas = annotations.and_then(|it| it.remove("kimg/initial-replicas"));
        let is_new = replicas.is_some() && self.api.get(path)?.is_none();
        let applied = self.api.write(
            "PATCH",
            &format!("{path}?fieldManager=kimg&force=true&fieldValidation=Strict"),
            object,
        )?;
        let Some(replicas) = replicas.filter(|_| is_new) else { return Ok(applied) };
        // Under another manager, or the next apply would take the field away again.
        let replicas = replicas.as_str().and_then(|it| it.parse().ok()).unwrap_or(replicas);
        self.api.write("PATCH", path, &json!({ "spec": { "replicas": replicas } }))
    }
}
