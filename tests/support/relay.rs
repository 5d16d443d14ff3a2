//! Stand-ins on loopback for what lies between a client and a server: distance, or a proxy.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

/// An address that leads to `server`, at `round_trip` from it. Bandwidth has no limit.
pub fn distant(server: &str, round_trip: Duration) -> String {
    relay(on_loopback(), server, round_trip / 2, move |_| sleep(round_trip))
}

/// The address of an HTTP proxy, whose every tunnel leads to `server`.
pub fn proxy(server: &str) -> String {
    relay(on_loopback(), server, Duration::ZERO, |mut client| {
        let head = BufReader::new(client).lines().map_while(Result::ok);
        head.take_while(|line| !line.is_empty()).for_each(drop);
        client.write_all(b"HTTP/1.1 200 -\r\n\r\n").unwrap();
    })
}

/// Leads `listener`, which may be in a node's network, to `server`.
pub fn bridge(listener: TcpListener, server: &str) {
    relay(listener, server, Duration::ZERO, |_| {});
}

fn on_loopback() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

fn relay(
    listener: TcpListener,
    server: &str,
    delay: Duration,
    greet: impl Fn(&TcpStream) + Copy + Send + 'static,
) -> String {
    let server = server.to_owned();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(&server).unwrap();
            thread::spawn(move || {
                greet(&client);
                thread::scope(|scope| {
                    scope.spawn(|| carry(&client, &server, delay));
                    carry(&server, &client, delay);
                });
            });
        }
    });
    address
}

fn carry(mut from: &TcpStream, mut to: &TcpStream, delay: Duration) {
    let (sender, in_flight) = mpsc::channel::<(Instant, Vec<u8>)>();
    to.set_nodelay(true).unwrap();
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut buffer = vec![0; 256 << 10];
            while let Ok(count @ 1..) = from.read(&mut buffer)
                && sender.send((Instant::now() + delay, buffer[..count].to_vec())).is_ok()
            {
            }
        });
        let _a_side_may_hang_up = in_flight.into_iter().try_for_each(|(due, bytes)| {
            sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)
        });
        let _it_may_be_closed = to.shutdown(Shutdown::Write);
    });
}
