//! Both ends of a SOCKS 5 connection by name, without authentication, as `ssh -D` offers it.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Result, ensure};

const GREETING: [u8; 3] = [5, 1, 0];
const WELCOME: [u8; 2] = [5, 0];
const CONNECT_BY_NAME: [u8; 4] = [5, 1, 0, 3];
const HOST_UNREACHABLE: u8 = 4;

fn read<const N: usize>(mut stream: &TcpStream) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn read_host_and_port(mut stream: &TcpStream, address_type: u8) -> Result<(Vec<u8>, u16)> {
    let size = match address_type {
        1 => 4,
        4 => 16,
        _ => read::<1>(stream)?[0],
    };
    let mut host = vec![0; size.into()];
    stream.read_exact(&mut host)?;
    Ok((host, u16::from_be_bytes(read(stream)?)))
}

pub fn connect(mut proxy: TcpStream, host: &str, port: u16) -> Result<TcpStream> {
    proxy.write_all(&GREETING)?;
    ensure!(read(&proxy)? == WELCOME, "the proxy is not SOCKS 5, or wants a password");
    let size = [u8::try_from(host.len())?];
    proxy
        .write_all(&[&CONNECT_BY_NAME[..], &size, host.as_bytes(), &port.to_be_bytes()].concat())?;
    let [_, outcome, _, address_type] = read(&proxy)?;
    ensure!(outcome == 0, "the proxy cannot reach it");
    read_host_and_port(&proxy, address_type)?;
    Ok(proxy)
}

/// Takes a client's request, and returns the connection that `open` made for it.
pub fn accept(
    mut client: &TcpStream,
    open: impl FnOnce(&str, u16) -> Result<TcpStream>,
) -> Result<TcpStream> {
    ensure!(read(client)? == GREETING, "not SOCKS 5");
    client.write_all(&WELCOME)?;
    ensure!(read(client)? == CONNECT_BY_NAME, "not a connection by name");
    let (host, port) = read_host_and_port(client, CONNECT_BY_NAME[3])?;
    let server = open(str::from_utf8(&host)?, port);
    let outcome = if server.is_ok() { 0 } else { HOST_UNREACHABLE };
    client.write_all(&[5, outcome, 0, 1, 0, 0, 0, 0, 0, 0])?;
    server
}
