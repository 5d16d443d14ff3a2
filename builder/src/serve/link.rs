//! The one network interface that is served, and sockets on it.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};

use crate::problem::Problem;

pub struct Link {
    name: String,
    pub address: Ipv4Addr,
    pub netmask: Ipv4Addr,
}

impl Link {
    pub fn find(name: &str) -> Result<Self> {
        let links = nix::ifaddrs::getifaddrs()?.filter_map(|entry| {
            let [address, netmask] =
                [entry.address?, entry.netmask?].map(|it| Some(it.as_sockaddr_in()?.ip()));
            Some(Self { name: entry.interface_name, address: address?, netmask: netmask? })
        });
        let (own, others): (Vec<_>, Vec<_>) = links.partition(|link| link.name == name);
        own.into_iter().next().with_context(|| {
            let others: Vec<_> = others.into_iter().map(|link| link.name).collect();
            Problem::new(format!("no interface `{name}` has an IPv4 address"))
                .hint(format!("choose among {}", others.join(", ")))
        })
    }

    /// It hears broadcasts too, and only those on this interface.
    pub fn udp(&self, port: u16) -> Result<UdpSocket> {
        let open = || {
            let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
            socket.set_broadcast(true)?;
            socket.bind_device(Some(self.name.as_bytes()))?;
            socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).into())?;
            std::io::Result::Ok(socket.into())
        };
        open().with_context(|| self.unavailable("UDP", port))
    }

    pub fn tcp(&self, port: u16) -> Result<TcpListener> {
        TcpListener::bind((self.address, port)).with_context(|| self.unavailable("TCP", port))
    }

    fn unavailable(&self, protocol: &str, port: u16) -> Problem {
        Problem::new(format!("cannot listen on {protocol} port {port} of {}", self.name))
            .hint("run it as root, on a machine where nothing else has that port")
    }
}
