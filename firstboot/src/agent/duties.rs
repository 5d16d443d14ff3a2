//! What the agent goes on doing for as long as it runs, each in a thread of its own.

use std::thread::Scope;

use anyhow::Result;
use kimg_firstboot::config::Component::{KubeControllerManager, Kubelet};
use kimg_firstboot::remote::KnownNode;
use kimg_firstboot::standing::Roll;

use super::Agent;
use crate::kube::api::{Api, Objects};
use crate::kube::approval::{self, Approver};
use crate::kube::nodes::{self, NodeObject};
use crate::kube::{balancer, floating};
use crate::{cni, host, kube, services};

impl Agent<'_> {
    pub fn take_up_control_planes_duties<'s>(&'s self, scope: &'s Scope<'s, '_>, roll: Roll) {
        let node = self.node;
        self.leading.call_once(|| {
            let approver = Approver { cluster: &node.config.cluster, roll };
            scope.spawn(move || {
                kube::follow(node, approval::PATH, |api, csrs| approver.review(api, csrs))
            });
            if let Some(address) = node.config.cluster.floating_address {
                scope.spawn(move || floating::contend(node, address));
            }
        });
    }

    pub fn take_up_nodes_duties<'s>(&'s self, scope: &'s Scope<'s, '_>) {
        let node = self.node;
        self.following.call_once(|| {
            scope.spawn(|| kube::follow(node, nodes::PATH, |_, nodes| self.take_in(nodes)));
            if !node.is_alone() {
                let learn = |_: &Api, slices: &_| self.balancer.learn(slices);
                scope.spawn(move || kube::follow(node, balancer::ANNOUNCEMENTS, learn));
            }
            scope.spawn(|| {
                let Err(error) = outlast_clock_corrections();
                eprintln!("following the clock: {error:#}");
            });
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
        cni::follow(self.node, nodes)
    }
}

/// Both keep tokens that are not valid yet once the clock has gone back. The controller manager
/// also takes each heartbeat for older than the last, and so every node for dead.
fn outlast_clock_corrections() -> Result<std::convert::Infallible> {
    loop {
        host::clock::await_step_back()?;
        eprintln!("the clock was set back, so what remembers the wrong time is restarted");
        services::restart_if_running(&[KubeControllerManager, Kubelet])?;
    }
}
