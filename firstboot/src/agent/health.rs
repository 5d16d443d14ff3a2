//! How the node is, and whether a new image or edition has proved itself.

use anyhow::Result;
use kimg_firstboot::config::{Component, Role, Store};
use kimg_firstboot::remote::{KnownNode, Status, Verdict};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::Agent;
use super::bring_up::REMOVED;
use crate::kube::nodes::{HEARTBEATS, NodeObject};
use crate::record::Record;
use crate::step::{Poll, Step};
use crate::{
    addons, backup, boot, certificates, cni, edition, etcd, host, kube, services, slots, step,
};

impl Agent<'_> {
    pub fn status(&self) -> Result<Status> {
        let (node, (last_backup, backup_trouble)) = (self.node, backup::report());
        Ok(Status {
            name: node.name.clone(),
            pool: node.config.pool_name().into(),
            boot_id: host::boot_id()?,
            standing: self.seat.as_ref().and_then(|seat| seat.standing(Store::Main)),
            trouble: self.trouble().unwrap_or_else(|error| Some(format!("{error:#}"))),
            is_retired: Record::is_retired()?,
            has_stopped: step::is_waiting_in(REMOVED),
            refusals: node.metadata.refusals().map(|it| it.to_string()).collect(),
            overridden: boot::overridden_files(),
            nodes: match node.config.role {
                Role::Worker(_) => Vec::new(),
                _ => self.known_nodes.lock().unwrap().iter().map(summary).collect(),
            },
            revision: node.config.cluster.revision,
            digests: (!edition::is_on_trial()).then(|| node.config.edition().digests()),
            slots: slots::report()?,
            etcd: self.seat.as_ref().and_then(etcd::upkeep::report),
            certificates_end: certificates::first_end(),
            last_backup,
            backup_trouble,
            addons: self.addons.states(),
        })
    }

    fn trouble(&self) -> Result<Option<String>> {
        if let Some(unfinished) = step::unfinished() {
            return Ok(Some(unfinished));
        }
        if let Some(component) = services::first_stopped(&self.node.config.services())? {
            return Ok(Some(format!("{component} is not running")));
        }
        if let Role::Etcd { .. } = self.node.config.role {
            return Ok(None);
        }
        if let Poll::Pending(awaited) = cni::is_up(self.node) {
            return Ok(Some(format!("waiting for {awaited}")));
        }
        let api = kube::connect(self.node)?.within(std::time::Duration::from_secs(3));
        Ok(api.unready().map(|why| format!("the API is not ready ({why})")))
    }

    /// The end of every bring-up: keeps an image that is on trial, and any edition that is not.
    pub fn conclude(&self, step: &Step) -> Result<()> {
        if edition::is_on_trial() || slots::trial()?.is_some() {
            services::wait_for(step, Component::Kubelet, || self.proof())?;
            slots::keep()?;
        }
        if !matches!(self.node.config.role, Role::Etcd { .. }) {
            let api = kube::connect(self.node)?;
            step.wait(|| Ok(addons::announce(&api, self.node, addons::Stage::Rest)))?;
        }
        Record::update(self.node, |_| {})
    }

    /// A Node stays Ready for most of a minute after its kubelet has broken, and a component with a
    /// bad setting may take a moment to exit.
    fn proof(&self) -> Result<Poll<()>> {
        let node = self.node;
        if let Some(component) = services::first_unsteady(&node.config.services())? {
            return Ok(Poll::Pending(format!("{component} to stay up")));
        }
        if let Role::Etcd { .. } = node.config.role {
            return Ok(Poll::Ready(()));
        }
        let path = format!("{HEARTBEATS}/{}", node.name);
        let lease =
            kube::connect(node).and_then(|api| api.get(&path)).ok().flatten().unwrap_or_default();
        let renewed = lease["spec"]["renewTime"]
            .as_str()
            .and_then(|it| OffsetDateTime::parse(it, &Rfc3339).ok());
        Ok(match renewed > Some(services::started_at(Component::Kubelet)?) {
            true => Poll::Ready(()),
            false => Poll::Pending("the kubelet to reach the API".into()),
        })
    }

    pub fn keep_edition(&self, digest: &str) -> Result<Verdict> {
        if let Some(why) = edition::why_reverted()? {
            return Ok(Verdict::Reverted(why));
        }
        let Some(edition) = self.edition.clone().filter(|it| it.digest() == digest) else {
            return Ok(Verdict::Pending("the agent to start over".into()));
        };
        if let Some(trouble) = self.trouble()? {
            return Ok(Verdict::Pending(trouble));
        }
        edition::note(self.node.config, edition, None)?;
        Record::update(self.node, |_| {}).map(|()| Verdict::Kept)
    }
}

fn summary((name, node): (&String, &NodeObject)) -> KnownNode {
    KnownNode {
        name: name.clone(),
        address: node.address(),
        is_control_plane: node.is_control_plane(),
        is_ready: node.is_ready(),
    }
}
