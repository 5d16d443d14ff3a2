//! The steps from a machine that knows its place to a Ready node, and the duties that follow.

use std::convert::Infallible;
use std::thread::{self, Scope};
use std::time::Duration;

use anyhow::Result;
use kimg_firstboot::config::Component::*;
use kimg_firstboot::config::{Cni, Invitation, Role};
use kimg_firstboot::progress::LAST_STEP;
use kimg_firstboot::remote::KnownNode;

use super::Agent;
use crate::etcd::membership::Membership;
use crate::kube::api::{Api, Objects};
use crate::kube::approval::{self, Approver};
use crate::kube::nodes::{self, NodeObject};
use crate::kube::{balancer, bootstrap, control_plane, objects};
use crate::plan::Plan;
use crate::record::Record;
use crate::step::{Poll, Reported, Step, step};
use crate::{cni, etcd, host, kube, services};

fn is_etcd_healthy_after_a_pause() -> bool {
    thread::sleep(Duration::from_secs(2));
    etcd::is_healthy()
}

impl Agent<'_> {
    pub fn bring_up<'s>(&'s self, scope: &'s Scope<'s, '_>) -> Result<Infallible, Reported> {
        if let Role::Worker(invitation) = &self.node.config.role {
            self.bring_up_worker(scope, invitation)?;
        }
        let Some(membership) = &self.membership else {
            loop {
                thread::park();
            }
        };
        self.bring_up_control_plane(scope, membership)?;
        loop {
            // An election is no news.
            while (0..3).any(|_| is_etcd_healthy_after_a_pause()) {}
            step("etcd", |step| services::wait_for(step, Etcd, || membership.tend(step)))?;
            step(LAST_STEP, |_| Ok(()))?;
        }
    }

    fn bring_up_control_plane<'s>(
        &'s self,
        scope: &'s Scope<'s, '_>,
        membership: &Membership,
    ) -> Result<(), Reported> {
        let (node, secrets) = (self.node, membership.secrets);
        let (roll, stage) = step("founding", |step| membership.settle(step))?;
        let api = step("configuration", |_| {
            let member = etcd::Launch { seat: &membership.seat, roll: &roll, stage: &stage };
            Plan::control_plane(node, secrets, &member).apply(node)?;
            control_plane::write_admin_kubeconfig(node, secrets)?;
            kube::connect(node)
        })?;
        step("etcd", |step| {
            services::start(&[Etcd])?;
            services::wait_for(step, Etcd, || membership.tend(step))
        })?;
        step("api-server", |step| {
            services::start(&[KubeApiserver, Containerd])?;
            self.prepare_network()?;
            let unready = |why| Poll::Pending(format!("/readyz ({why})"));
            services::wait_for(step, KubeApiserver, || {
                Ok(api.unready().map_or(Poll::Ready(()), unready))
            })
        })?;
        // Clients start only now: one that is turned away backs off for longer than the wait was.
        step("kubelet", |step| {
            if let Some(subnet) = objects::register(&api, node)?.filter(|_| self.has_bridge()) {
                cni::set_up_bridge(subnet, self.link)?;
            }
            services::start(&[Kubelet, KubeControllerManager, KubeScheduler])?;
            objects::apply_manifest(&api, "access", &node.values())?;
            let approver = Approver { cluster: &node.config.cluster, roll };
            self.approving.call_once(|| {
                scope.spawn(move || {
                    kube::follow(node, approval::PATH, |api, csrs| approver.review(api, csrs))
                });
            });
            self.follow_cluster(scope);
            self.await_node(step, &api)
        })?;
        step(LAST_STEP, |step| {
            // Only now, since a kubelet that is kept waiting for its certificate backs off.
            bootstrap::offer(&api, &secrets.join_token)?;
            match self.images.called("coredns") {
                Some(image) => objects::apply_dns(&api, node, image)?,
                None => step.note("no baked image is called `coredns`, so the cluster has no DNS"),
            }
            services::wait_for(step, KubeControllerManager, || Ok(objects::pod_prerequisites(&api)))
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
            self.prepare_network()
        })?;
        let api = step("joining", |step| {
            let is_known = bootstrap::has_certificate()?;
            step.wait(|| match self.balancer.has_ready_server() {
                true if is_known => Ok(Poll::Ready(())),
                true => bootstrap::is_accepted(invitation),
                false => Ok(Poll::Pending("an API server in control_plane to be ready".into())),
            })?;
            services::start(&[Kubelet])?;
            let awaited =
                "its certificate: a control plane grants one unless a live node has this name";
            let api = || Ok(kube::connect(node).map_or(Poll::Pending(awaited.into()), Poll::Ready));
            services::wait_for(step, Kubelet, api)
        })?;
        step("kubelet", |step| {
            self.follow_cluster(scope);
            self.await_node(step, &api)?;
            Record::of(node, None).save()
        })?;
        step(LAST_STEP, |step| services::wait_for(step, Kubelet, || Ok(bootstrap::is_serving())))
    }

    fn has_bridge(&self) -> bool {
        self.node.config.cluster.cni == Cni::Bridge
    }

    fn prepare_network(&self) -> Result<()> {
        host::route_services(self.node.config.cluster.service_range, self.link)?;
        if self.has_bridge() { cni::masquerade(&self.node.values()) } else { Ok(()) }
    }

    fn await_node(&self, step: &Step, api: &Api) -> Result<()> {
        let boot_id = fs_err::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let status = || Ok(objects::node_status(api, self.node, boot_id.trim(), self.has_bridge()));
        services::wait_for(step, Kubelet, status)?;
        if !self.has_bridge() {
            step.note("cni is `none`, so the node is not Ready until a pod network is installed");
        }
        services::start(&[KubeProxy])
    }

    /// Starts to follow the nodes and the API servers, for as long as the agent runs.
    fn follow_cluster<'s>(&'s self, scope: &'s Scope<'s, '_>) {
        let node = self.node;
        self.following.call_once(|| {
            scope.spawn(|| kube::follow(node, nodes::PATH, |_, nodes| self.take_in(nodes)));
            if !node.is_alone() {
                let learn = |_: &Api, slices: &_| self.balancer.learn(slices);
                scope.spawn(move || kube::follow(node, balancer::ANNOUNCEMENTS, learn));
            }
        });
    }

    fn take_in(&self, nodes: &Objects<NodeObject>) -> Result<()> {
        let known = |(name, node): (&String, &NodeObject)| KnownNode {
            name: name.clone(),
            address: node.address(),
            is_control_plane: node.is_control_plane(),
            is_ready: node.is_ready(),
        };
        *self.known_nodes.lock().unwrap() = nodes.iter().map(known).collect();
        if self.has_bridge() { cni::connect(self.node, self.link, nodes) } else { Ok(()) }
    }
}
