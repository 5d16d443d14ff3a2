//! The steps from a machine that knows its place to a Ready node.

use std::convert::Infallible;
use std::thread::{self, Scope};
use std::time::Duration;

use anyhow::Result;
use kimg_firstboot::config::Component::*;
use kimg_firstboot::config::{Cni, Invitation, Role, Secrets};
use kimg_firstboot::progress::LAST_STEP;
use kimg_firstboot::standing::{Roll, Store};

use super::Agent;
use crate::etcd::membership::Membership;
use crate::etcd::seat::Seat;
use crate::etcd::witness;
use crate::kube::api::Api;
use crate::kube::{bootstrap, control_plane, objects};
use crate::plan::Plan;
use crate::record::Record;
use crate::step::{Poll, Reported, Step, step};
use crate::{cni, etcd, host, kube, services};

/// The names of the steps that found or join a store, and that start its member.
fn steps_of(store: Store) -> (&'static str, &'static str) {
    match store {
        Store::Main => ("founding", "etcd"),
        Store::Events => ("founding-events", "etcd-events"),
    }
}

impl Agent<'_> {
    pub fn bring_up<'s>(&'s self, scope: &'s Scope<'s, '_>) -> Result<Infallible, Reported> {
        match &self.node.config.role {
            Role::ControlPlane { secrets, .. } => self.bring_up_control_plane(scope, secrets)?,
            Role::Worker(invitation) => self.bring_up_worker(scope, invitation)?,
            Role::Etcd { .. } => self.bring_up_etcd().and_then(|_| step(LAST_STEP, |_| Ok(())))?,
        }
        self.tend_members()
    }

    fn seat(&self) -> &Seat<'_> {
        self.seat.as_ref().expect("only a worker has none")
    }

    /// Returns the founders of the main cluster.
    fn bring_up_etcd(&self) -> Result<Roll, Reported> {
        let start = |store| {
            let (member, (founding, starting)) =
                (Membership { seat: self.seat(), store }, steps_of(store));
            let (roll, stage) = step(founding, |step| member.settle(step))?;
            step(starting, |step| {
                etcd::plan(&member, &roll, &stage).apply(self.node)?;
                services::start(&[store.component()])?;
                services::wait_for(step, store.component(), || member.tend(step))
            })?;
            Ok(roll)
        };
        let Some((&main, others)) = self.node.config.stores().split_first() else {
            return step("etcd", |step| witness::await_etcd(self.seat(), step));
        };
        let roll = start(main)?;
        others.iter().try_for_each(|&store| start(store).map(drop))?;
        Ok(roll)
    }

    fn tend_members(&self) -> Result<Infallible, Reported> {
        let is_healthy_after_a_pause = |store| {
            thread::sleep(Duration::from_secs(2));
            etcd::is_healthy(store)
        };
        for &store in self.node.config.stores().iter().cycle() {
            // An election is no news.
            if !(0..3).any(|_| is_healthy_after_a_pause(store)) {
                let member = Membership { seat: self.seat(), store };
                step(steps_of(store).1, |step| {
                    services::wait_for(step, store.component(), || member.tend(step))
                })?;
                step(LAST_STEP, |_| Ok(()))?;
            }
        }
        if let Some(seat) = &self.seat {
            witness::await_usurper(seat);
            // That step fails, and says why.
            return Err(self.bring_up_etcd().err().unwrap_or(Reported));
        }
        super::rest()
    }

    fn bring_up_control_plane<'s>(
        &'s self,
        scope: &'s Scope<'s, '_>,
        secrets: &Secrets,
    ) -> Result<(), Reported> {
        let node = self.node;
        let api = step("configuration", |_| {
            Plan::control_plane(node, secrets).apply(node)?;
            control_plane::write_admin_kubeconfig(node)?;
            kube::connect(node)
        })?;
        let roll = self.bring_up_etcd()?;
        step("api-server", |step| {
            services::start(&[KubeApiserver, Containerd])?;
            cni::prepare(node)?;
            let unready = |why| Poll::Pending(format!("/readyz ({why})"));
            services::wait_for(step, KubeApiserver, || {
                Ok(api.unready().map_or(Poll::Ready(()), unready))
            })
        })?;
        // Clients start only now: one that is turned away backs off for longer than the wait was.
        step("kubelet", |step| {
            cni::attach(node, &objects::register(&api, node)?)?;
            services::start(&[Kubelet, KubeControllerManager, KubeScheduler])?;
            objects::apply_manifest(&api, "access", &node.values())?;
            if node.cni() == Cni::KubeRouter {
                cni::kube_router::apply(&api, node)?;
            }
            self.take_up_control_planes_duties(scope, roll);
            self.take_up_nodes_duties(scope);
            self.await_node(step, &api)
        })?;
        step(LAST_STEP, |step| {
            // Only now, since a kubelet that is kept waiting for its certificate backs off.
            bootstrap::offer(&api, &secrets.join_token)?;
            match node.images.called("coredns") {
                Some(image) => objects::apply_dns(&api, node, image)?,
                None => step.note("no baked image is called `coredns`, so the cluster has no DNS"),
            }
            services::wait_for(step, KubeControllerManager, || {
                Ok(objects::pod_prerequisites(&api))
            })?;
            self.await_network(step)
        })
    }

    fn bring_up_worker<'s>(
        &'s self,
        scope: &'s Scope<'s, '_>,
        invitation: &Invitation,
    ) -> Result<(), Reported> {
        let node = self.node;
        step("configuration", |_| {
            Plan::worker(node, invitation).apply(node)?;
            services::start(&[Containerd])?;
            cni::prepare(node)
        })?;
        self.take_up_workers_duties(scope);
        let api = step("joining", |step| {
            let is_known = bootstrap::has_certificate()?;
            step.wait(|| match self.balancer.complaint() {
                None if is_known => Ok(Poll::Ready(())),
                None => bootstrap::is_welcome(invitation),
                Some(why) => Ok(Poll::Pending(format!("an API server to be ready ({why})"))),
            })?;
            services::start(&[Kubelet])?;
            let awaited =
                "its certificate: a control plane grants one unless a live node has this name";
            let api = || Ok(kube::connect(node).map_or(Poll::Pending(awaited.into()), Poll::Ready));
            services::wait_for(step, Kubelet, api)
        })?;
        step("kubelet", |step| {
            services::wait_for(step, Kubelet, || objects::annotate(&api, node))?;
            self.take_up_nodes_duties(scope);
            self.await_node(step, &api)?;
            Record::of(node).save()
        })?;
        step(LAST_STEP, |step| {
            services::wait_for(step, Kubelet, || Ok(bootstrap::is_serving()))?;
            self.await_network(step)
        })
    }

    fn await_node(&self, step: &Step, api: &Api) -> Result<()> {
        let (node, has_network) = (self.node, self.node.cni() != Cni::None);
        let boot_id = fs_err::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let status = || Ok(objects::node_status(api, node, boot_id.trim(), has_network));
        services::wait_for(step, Kubelet, status)?;
        if !has_network {
            step.note("cni is `none`, so the node is not Ready until a pod network is installed");
        }
        if node.config.cluster.has_kube_proxy() { services::start(&[KubeProxy]) } else { Ok(()) }
    }

    fn await_network(&self, step: &Step) -> Result<()> {
        services::wait_for(step, Kubelet, || Ok(cni::is_up(self.node)))?;
        let cluster = &self.node.config.cluster;
        if cluster.dns_for_hosts { host::resolver::use_cluster_dns(cluster) } else { Ok(()) }
    }
}
