//! A stand-in for a metadata service, as strict as the real ones about tokens and headers.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard};

use nix::sched::{CloneFlags, setns};

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// Whether it answers everything with 503.
    pub is_down: bool,
    /// Whether it throttles every third request, and lets EC2's token expire as often.
    pub is_flaky: bool,
    pub requests: usize,
    /// Requests without the platform's header.
    pub improper: usize,
    token: usize,
}

pub struct Service {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Service {
    /// Listens at `address` in the network `namespace`.
    pub fn start(namespace: &File, address: &str) -> Self {
        Self::start_at(namespace, &format!("{address}:0"))
    }

    pub fn start_at(namespace: &File, address: &str) -> Self {
        let bind = || {
            setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
            TcpListener::bind(address).unwrap()
        };
        let listener = std::thread::scope(|scope| scope.spawn(bind).join().unwrap());
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let lines = BufReader::new(&client).lines().map_while(Result::ok);
                let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let (status, body) = shared.lock().unwrap().answer(&request.join("\n"));
                let length = body.len();
                let head = format!("HTTP/1.1 {status} .\r\nContent-Length: {length}\r\n\r\n");
                let _the_client_may_be_gone = client.write_all(&[head.as_bytes(), &body].concat());
            }
        });
        Self { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn serve(&self, prefix: &str, files: &[(&str, &str)]) {
        let files = files.iter().map(|(name, text)| (format!("{prefix}{name}"), (*text).into()));
        self.state().files.extend(files);
    }
}

impl State {
    fn answer(&mut self, request: &str) -> (u16, Vec<u8>) {
        self.requests += 1;
        let path = request.split(' ').nth(1).unwrap_or_default();
        let has =
            |header: &str| request.to_lowercase().lines().any(|line| line.starts_with(header));
        if self.is_down {
            return (503, Vec::new());
        }
        if self.is_flaky && self.requests.is_multiple_of(3) {
            self.token += 1;
            return (if path.starts_with("/latest") { 401 } else { 429 }, Vec::new());
        }
        let is_proper = if request.starts_with("PUT /latest/api/token ") {
            if has("x-aws-ec2-metadata-token-ttl-seconds: ") {
                return (200, format!("token-{}-", self.token).into());
            }
            false
        } else if path.starts_with("/latest") {
            has(&format!("x-aws-ec2-metadata-token: token-{}-", self.token))
        } else {
            !path.starts_with("/computeMetadata") || has("metadata-flavor: google")
        };
        self.improper += usize::from(!is_proper);
        match self.files.get(path) {
            _ if !is_proper => (403, Vec::new()),
            Some(content) => (200, content.clone()),
            None => (404, Vec::new()),
        }
    }
}
