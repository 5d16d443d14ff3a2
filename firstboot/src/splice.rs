//! Joining two connections, as every proxy does.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::thread;

/// Carries bytes both ways until both sides are done, or either fails.
pub fn splice(client: &TcpStream, server: &TcpStream) -> io::Result<()> {
    let carry = |mut from: &TcpStream, mut to: &TcpStream| {
        to.set_nodelay(true)?;
        let carried = io::copy(&mut from, &mut to);
        to.shutdown(if carried.is_ok() { Shutdown::Write } else { Shutdown::Both })
    };
    thread::scope(|scope| {
        scope.spawn(|| carry(client, server));
        carry(server, client)
    })
}
