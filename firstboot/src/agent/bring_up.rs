//! The steps from a machine that knows its place to a Ready node.

use std::thread::{self, Scope};
use std::time::Duration;

use anyhow::Result;
use kimg_firstboot::config::Component::*;
use kimg_firstboot::config::{Cni, Invitation, Role, Secrets, Store};
use kimg_firstboot::progress::LAST_STEP;
use kimg_firstboot::standing::{Roll, Standing};

use super::{Agent, catch_up};
use crate::addons::{self, Stage};
use crate::api::Api;
use crate::etcd::membership::Membership;
use crate::etcd::seat::Seat;
use crate::etcd::{succession, witness};
use crate::kube::{bootstrap, containerd, control_plane, objects};
use crate::record::Record;
use crate::step::{Poll, Reported, Step, step};
use crate::{cni, etcd, host, kube, services, slots};

/// The step in which a node that was taken out of its cluster stops all, and then waits.
pub const REMOVED: &str = "removed";

/// The names of the steps that found or join a store, and that start its member.
fn steps_of(store: Store) -> (&'static str, &'static str) {
    match store {
        Store::Main => ("founding", "etcd"),
        Store::Events => ("founding-events", "etcd-events"),
    }
}

impl Agent<'_> {
    pub fn bring_up<'s>(&'s self, scope: &'s Scope<'s, '_>) -> Result<!, Reported> {
        if Record::is_retired().unwrap_or_default() {
            return self.stay_retired();
        }
        match &self.node.config.role {
            Role::ControlPlane { secrets, .. } => self.bring_up_control_plane(scope, secrets)?,
            Role::Worker(invitation) => self.bring_up_worker(scope, invitation)?,
            Role::Etcd { .. } => {
                self.bring_up_etcd()?;
                step(LAST_STEP, |step| self.catch_up().and_then(|()| self.conclude(step)))?;
            }
        }
        self.tend_members()
    }

    fn stay_retired(&self) -> Result<!, Reported> {
        step(REMOVED, |step| {
            services::kill(&[Kubelet, KubeProxy, KubeControllerManager, KubeScheduler])?;
            containerd::kill_containers();
            services::stop(KubeApiserver)?;
            step.wait(|| Ok(Poll::Pending("`kimg cluster reset`".into())))
        })
    }

    /// Before this node serves anything, it must not be behind a restore or a change of keys.
    fn catch_up(&self) -> Result<()> {
        if let Some(Standing::Pinned(roll, _)) = Record::standing(Store::Main)? {
            succession::give_way(self.seat(), &roll)?;
        }
        catch_up::with_control_planes(self.node.config)
    }

    fn seat(&self) -> &Seat<'_> {
        self.seat.as_ref().expect("only a worker has none")
    }

    /// Returns the founders of the main cluster.
    fn bring_up_etcd(&self) -> Result<Roll, Reported> {
        let start = |store| {
            let (member, (founding, starting)) =
                (Membership { seat: self.seat(), store }, steps_of(store));
            let (roll, stage) = step(founding, |step| {
                if Record::standing(store)?.is_some_and(|it| it.is_member()) {
                    self.catch_up()?;
                }
                member.settle(step)
            })?;
            step(starting, |step| {
                if slots::trial()?.is_some_and(|attempt| attempt.is_one_way) {
                    slots::keep()?;
                }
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

    fn tend_members(&self) -> Result<!, Reported> {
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
            kube::plan_control_plane(node, secrets).apply(node)?;
            containerd::remove_stale_hosts(&node.config.cluster)?;
            control_plane::write_admin_kubeconfig(node)?;
            kube::connect(node)
        })?;
        let roll = self.bring_up_etcd()?;
        step("api-server", |step| {
            self.catch_up()?;
            services::start(&[KubeApiserver, Containerd])?;
            containerd::forget_moved_tags(node.images)?;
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
            objects::grant_access(&api)?;
            step.wait(|| Ok(addons::announce(&api, node, Stage::Network)))?;
            self.see_to_addons(&api, Stage::Network);
            self.take_up_control_planes_duties(scope, roll);
            self.take_up_nodes_duties(scope);
            self.await_node(step, &api)
        })?;
        step(LAST_STEP, |step| {
            // Only now, since a kubelet that is kept waiting for its certificate backs off.
            bootstrap::offer(&api, &secrets.keys)?;
            if node.images.called("coredns").is_none() {
                step.note("no baked image is called `coredns`, so the cluster has no DNS");
            }
            self.see_to_addons(&api, Stage::Rest);
            services::wait_for(step, KubeControllerManager, || {
                Ok(objects::pod_prerequisites(&api))
            })?;
            self.await_network(step)?;
            self.conclude(step)
        })
    }

    fn bring_up_worker<'s>(
        &'s self,
        scope: &'s Scope<'s, '_>,
        invitation: &Invitation,
    ) -> Result<(), Reported> {
        let node = self.node;
        step("configuration", |_| {
            kube::plan_worker(node, invitation).apply(node)?;
            containerd::remove_stale_hosts(&node.config.cluster)?;
            containerd::forget_moved_tags(node.images)?;
            services::start(&[Containerd])?;
            cni::prepare(node)
        })?;
        self.take_up_workers_duties(scope);
        let api = step("joining", |step| {
            let is_known = bootstrap::has_certificate()?;
            let api = if is_known { kube::connect(node) } else { bootstrap::connect(invitation) }?;
            step.wait(|| match self.balancer.complaint() {
                None if is_known => Ok(Poll::Ready(())),
                None => bootstrap::is_welcome(&api),
                Some(why) => Ok(Poll::Pending(format!("an API server to be ready ({why})"))),
            })?;
            catch_up::with_api(node.config, &api)?;
            services::start(&[Kubelet])?;
            let awaited =
                "its certificate: a control plane grants one unless a live node has this name";
            let api = || Ok(kube::connect(node).map_or(Poll::Pending(awaited.into()), Poll::Ready));
            services::wait_for(step, Kubelet, api)
        })?;
        step("kubelet", |step| {
            services::wait_for(step, Kubelet, || objects::annotate(&api, node))?;
            services::wait_for(step, Kubelet, || Ok(addons::announce(&api, node, Stage::Network)))?;
            self.take_up_nodes_duties(scope);
            self.await_node(step, &api)?;
            Record::update(node, |_| {})
        })?;
        step(LAST_STEP, |step| {
            services::wait_for(step, Kubelet, || Ok(bootstrap::is_serving()))?;
            self.await_network(step)?;
            self.conclude(step)
        })
    }

    fn await_node(&self, step: &Step, api: &Api) -> Result<()> {
        let (node, has_network) = (self.node, self.node.cni() != Cni::None);
        let boot_id = host::boot_id()?;
        let status = || Ok(objects::node_status(api, node, &boot_id, has_network));
        let proxy = || match node.config.cluster.has_kube_proxy() {
            true => services::start(&[KubeProxy]),
            false => services::stop(KubeProxy),
        };
        // Such a network reaches the API through its Service. Otherwise Ready comes sooner without.
        if node.cni() == Cni::Addon {
            proxy()?;
        }
        services::wait_for(step, Kubelet, status)?;
        if !has_network {
            step.note("cni is `none`, so the node is not Ready until a pod network is installed");
        }
        proxy()
    }

    fn await_network(&self, step: &Step) -> Result<()> {
        services::wait_for(step, Kubelet, || Ok(cni::is_up(self.node)))?;
        let cluster = &self.node.config.cluster;
        if cluster.dns_for_hosts { host::resolver::use_cluster_dns(cluster) } else { Ok(()) }
    }
}
