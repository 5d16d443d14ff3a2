//! An HTTP server on loopback that remembers its requests, and misbehaves when told to.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub range_start: Option<usize>,
    /// How many requests came before it.
    pub number: usize,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

pub struct Reply {
    pub status: u16,
    pub headers: String,
    pub body: Vec<u8>,
    /// Close the connection after this much of the body.
    pub cut_at: Option<usize>,
    /// Leave the closing to the client.
    pub stalls: bool,
}

impl Reply {
    pub fn status(status: u16) -> Self {
        Self { status, headers: String::new(), body: Vec::new(), cut_at: None, stalls: false }
    }

    pub fn whole(body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..Self::status(200) }
    }

    pub fn redirect(to: &str) -> Self {
        Self { headers: format!("Location: {to}\r\n"), ..Self::status(307) }
    }

    /// What `request` asks for of `file`.
    pub fn ranged(file: &[u8], request: &Request) -> Self {
        let Some(start) = request.range_start else { return Self::whole(file) };
        let headers = format!("Content-Range: bytes {start}-{}/{}\r\n", file.len() - 1, file.len());
        Self { headers, body: file[start..].into(), ..Self::status(206) }
    }
}

pub struct Server {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn new(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (requests, answer) = (Arc::new(Mutex::new(Vec::new())), Arc::new(answer));
        let log = requests.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (log, answer) = (log.clone(), answer.clone());
                std::thread::spawn(move || serve(stream, &log, &*answer));
            }
        });
        Self { url, requests }
    }

    pub fn of_folder(folder: PathBuf) -> Self {
        Self::new(move |request| {
            let path = request.path[1..].replace("%2b", "+");
            std::fs::read(folder.join(path)).map_or(Reply::status(404), Reply::whole)
        })
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

fn serve(
    mut stream: TcpStream,
    log: &Mutex<Vec<Request>>,
    answer: &dyn Fn(&Request) -> Reply,
) -> Option<()> {
    let mut reader = BufReader::new(stream.try_clone().ok()?);
    let mut head = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let path = head.next()?.split(' ').nth(1).filter(|path| path.starts_with('/'))?.to_owned();
    let header = |line: String| line.split_once(": ").map(|it| (it.0.to_lowercase(), it.1.into()));
    let headers: BTreeMap<_, String> = head.filter_map(header).collect();
    let number = |name| headers.get(name)?.trim_matches(|c: char| !c.is_numeric()).parse().ok();
    let (range_start, len) = (number("range"), number("content-length").unwrap_or(0));
    let body = std::io::read_to_string((&mut reader).take(len as u64)).ok()?;
    let request = {
        let mut log = log.lock().unwrap();
        let number = log.len();
        log.push_mut(Request { path, range_start, number, headers, body }).clone()
    };
    let Reply { status, headers, body, cut_at, stalls } = answer(&request);
    let len = body.len();
    write!(
        stream,
        "HTTP/1.1 {status} -\r\nContent-Length: {len}\r\nConnection: close\r\n{headers}\r\n"
    )
    .ok()?;
    stream.write_all(&body[..cut_at.unwrap_or(len).min(len)]).ok()?;
    stalls.then(|| reader.read_to_end(&mut Vec::new())).map(drop)
}
