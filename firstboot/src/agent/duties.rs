//! What the agent goes on doing for as long as it runs, each in a thread of its own.

use std::thread::{self, Scope};
use std::time::Duration;

use anyhow::Result;
use kimg_firstboot::config::Component::{KubeControllerManager, Kubelet};
use kimg_firstboot::config::{Cni, Store};
use kimg_firstboot::standing::{Roll, Standing};
use time::OffsetDateTime;

use super::Agent;
use crate::addons::Stage;
use crate::api::{Api, Objects};
use crate::etcd::{succession, upkeep};
use crate::host::address::Changes;
use crate::host::clock::{self, Correction};
use crate::kube::approval::{self, Approver};
use crate::kube::nodes::{self, NodeObject};
use crate::kube::{balancer, bootstrap, control_plane, floating};
use crate::node::Node;
use crate::{backup, certificates, cloud, cni, kube, services};

impl Agent<'_> {
    /// Those of control planes and etcd nodes, which must not wait for a bring-up that is stuck.
    pub fn take_up_seats_duties<'s>(&'s self, scope: &'s Scope<'s, '_>) {
        let (node, Some(seat)) = (self.node, &self.seat) else { return };
        scope.spawn(move || {
            repeat("renewing certificates", || {
                let (mut waited, due) =
                    (Duration::ZERO, node.certificate_lifetime().unsigned_abs() / 3);
                let left = || certificates::first_end().map(|end| end - OffsetDateTime::now_utc());
                // The clock may jump, and the last renewal may have failed.
                while waited < due && left().is_none_or(|left| left > due) {
                    let pause = (due / 4).min(Duration::from_secs(600));
                    thread::sleep(pause);
                    waited += pause;
                }
                certificates::renew(node)?;
                node.config
                    .role
                    .secrets()
                    .map_or(Ok(()), |_| control_plane::write_admin_kubeconfig(node))
            })
        });
        scope.spawn(|| {
            repeat("looking for a restore", || {
                thread::sleep(Duration::from_secs(2));
                let standing = seat.standing(Store::Main);
                standing
                    .iter()
                    .flat_map(Standing::roll)
                    .try_for_each(|it| succession::give_way(seat, it))
            })
        });
        if !node.config.stores().is_empty() {
            scope.spawn(|| repeat("defragmenting", || upkeep::defragment_when_due(seat)));
        }
    }

    pub fn take_up_control_planes_duties<'s>(&'s self, scope: &'s Scope<'s, '_>, roll: Roll) {
        let node = self.node;
        self.in_role.call_once(|| {
            let approver = Approver { cluster: &node.config.cluster, roll };
            scope.spawn(move || {
                kube::follow(node, approval::PATH, |api, csrs| approver.review(api, csrs))
            });
            if let Some(address) = node.config.cluster.floating_address {
                scope.spawn(move || floating::contend(node, address));
            }
            if let Some(seat) =
                self.seat.as_ref().filter(|_| node.config.cluster.backup.every.0 > 0)
            {
                scope.spawn(|| repeat("taking a backup", || backup::keep_to_schedule(seat)));
            }
            scope.spawn(|| {
                repeat("applying add-ons", || {
                    let pause = (node.certificate_lifetime().unsigned_abs() / 6)
                        .min(Duration::from_secs(30));
                    thread::sleep(if self.addons.is_settled() {
                        pause
                    } else {
                        Duration::from_secs(2)
                    });
                    let api = kube::connect(node)?;
                    Stage::ALL.into_iter().for_each(|stage| self.see_to_addons(&api, stage));
                    Ok(())
                })
            });
            if cloud::has_api(node.metadata) {
                scope.spawn(|| {
                    repeat("asking the cloud", || {
                        thread::sleep(Duration::from_secs(15));
                        let known = self.known_nodes.lock().unwrap().clone();
                        cloud::remove_gone_nodes(&kube::connect(node)?, node.metadata, &known)
                    })
                });
            }
        });
    }

    /// No add-on may keep a node from coming up, so a failure here is only tried again.
    pub fn see_to_addons(&self, api: &Api, stage: Stage) {
        let outcome = self.addons.pass(api, self.node, stage);
        outcome.unwrap_or_else(|error| eprintln!("applying add-ons: {error:#}"));
    }

    pub fn take_up_workers_duties<'s>(&'s self, scope: &'s Scope<'s, '_>) {
        self.in_role.call_once(|| {
            scope.spawn(|| {
                repeat("checking certificates", || {
                    thread::sleep(Duration::from_secs(10));
                    bootstrap::replace_premature_certificates(self.node)
                })
            });
        });
    }

    pub fn take_up_nodes_duties<'s>(&'s self, scope: &'s Scope<'s, '_>) {
        let node = self.node;
        self.following.call_once(|| {
            // Each watch of all Nodes costs the API server work for every one of their changes.
            let path = match node.config.role.secrets().is_some() || node.cni() == Cni::Bridge {
                true => nodes::PATH.into(),
                false => format!("{}?fieldSelector=metadata.name%3D{}", nodes::PATH, node.name),
            };
            scope.spawn(move || kube::follow(node, &path, |_, nodes| self.take_in(nodes)));
            if !node.is_alone() {
                let learn = |_: &Api, slices: &_| self.balancer.learn(slices);
                scope.spawn(move || kube::follow(node, balancer::ANNOUNCEMENTS, learn));
            }
            scope.spawn(|| repeat("restoring routes", || self.restore_routes().map(drop)));
        });
    }

    fn take_in(&self, nodes: &Objects<NodeObject>) -> Result<()> {
        let mut known = self.known_nodes.lock().unwrap();
        known.clone_from(nodes);
        cni::follow(self.node, nodes)
    }

    /// The kernel drops routes along with an address, as when a cable is out for a moment.
    fn restore_routes(&self) -> Result<!> {
        let changes = Changes::follow()?;
        loop {
            changes.await_next()?;
            let known = self.known_nodes.lock().unwrap();
            // With no Nodes yet, this would take away the routes that an earlier agent made.
            if !known.is_empty() {
                cni::restore_routes(self.node, &known).unwrap_or_else(|it| eprintln!("{it:#}"));
            }
        }
    }
}

pub fn outlast_clock_corrections(node: &Node) -> ! {
    repeat("following the clock", || match clock::await_correction()? {
        // Both keep tokens that are not valid yet. The controller manager also takes each
        // heartbeat for older than the last, and so every node for dead.
        Correction::Back => {
            eprintln!("the clock was set back, so what remembers the wrong time is restarted");
            if node.config.role.secrets().is_some() {
                // Or it could read them again before their kubelets have replaced them.
                let api = kube::connect(node).map(|api| api.within(Duration::from_secs(10)));
                let _the_api_may_be_down = api.and_then(|api| api.delete(nodes::HEARTBEATS));
            }
            services::restart_if_running(&[KubeControllerManager, Kubelet])
        }
        Correction::FarForward => {
            eprintln!("the clock was set forward, so the agent starts over with new certificates");
            std::process::exit(0)
        }
    })
}

fn repeat(duty: &str, work: impl Fn() -> Result<()>) -> ! {
    loop {
        if let Err(error) = work() {
            eprintln!("{duty}: {error:#}");
            thread::sleep(Duration::from_secs(10));
        }
    }
}
