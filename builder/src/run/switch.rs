//! The network of container nodes: a bridge in a namespace of its own, which the host's network
//! knows nothing of.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};

use super::lab::Node;
use super::process::complete;
use crate::process::background;

/// Where slirp answers, in slirp4netns as in QEMU.
const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
pub const DNS_SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);

pub struct Switch {
    namespace: Arc<File>,
    uplink: Option<Child>,
}

/// Runs `work` in a thread of its own, since a namespace that it enters is the thread's for good.
pub fn apart<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| scope.spawn(work).join().expect("the thread does not panic"))
}

fn enter_new_network() -> Result<File> {
    unshare(CloneFlags::CLONE_NEWNET).context("cannot create a network namespace")?;
    Ok(File::open("/proc/thread-self/ns/net")?)
}

fn path_of(namespace: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd())
}

fn ip(arguments: &str) -> Result<()> {
    complete(Command::new("ip").args(arguments.split(' ')))
}

impl Switch {
    pub fn new(internet: bool) -> Result<Self> {
        let namespace = apart(|| {
            let namespace = enter_new_network()?;
            // Left to itself, a bridge changes its address as ports come and go.
            ip("link add br0 address 52:54:00:00:02:01 up type bridge")?;
            ip("address add 10.0.2.1/24 dev br0")?;
            ip("link set lo up")?;
            if internet {
                ip("tuntap add tap0 mode tap")?;
                ip("link set tap0 master br0 up")?;
            }
            Ok(namespace)
        })?;
        let uplink = internet.then(|| {
            let options =
                ["--netns-type=path", "--disable-host-loopback", &path_of(&namespace), "tap0"];
            background("slirp4netns")
                .args(options)
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
        });
        Ok(Self { uplink: uplink.transpose()?, namespace: Arc::new(namespace) })
    }

    /// Moves the calling thread into a new network that is `node`'s for one boot.
    pub fn plug_in(&self, node: &Node, boot: u32) -> Result<()> {
        let own = enter_new_network()?;
        // The last boot's port may not be gone yet.
        let (port, mac, path) =
            (format!("n{}-{boot}", node.address.octets()[3]), node.mac_address(), path_of(&own));
        setns(&self.namespace, CloneFlags::CLONE_NEWNET)?;
        ip(&format!(
            "link add {port} master br0 up type veth peer eth0 address {mac} netns {path}"
        ))?;
        setns(&own, CloneFlags::CLONE_NEWNET)?;
        ip(&format!("address add {}/24 dev eth0", node.address))?;
        if let Some(address) = node.address6 {
            ip(&format!("address add {address}/64 dev eth0 nodad"))?;
        }
        ip("link set eth0 up")?;
        if self.uplink.is_some() {
            ip(&format!("route add default via {GATEWAY}"))?;
        }
        Ok(())
    }

    /// Starts `work` in a thread that is on the switch, as are the threads that it starts.
    pub fn attach(&self, work: impl FnOnce() + Send + 'static) {
        let namespace = self.namespace.clone();
        thread::spawn(move || setns(&namespace, CloneFlags::CLONE_NEWNET).map(|()| work()));
    }
}

impl Drop for Switch {
    fn drop(&mut self) {
        if let Some(uplink) = &mut self.uplink {
            let _ = uplink.kill().and_then(|()| uplink.wait());
        }
    }
}
