//! `kimg serve`: netboots the hosts of a cluster file.

mod claims;
mod dhcp;
#[cfg(test)]
mod fuzz;
mod hosts;
mod http;
mod link;
mod tftp;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use kimg_firstboot::config::{DnsName, Secrets};
use kimg_firstboot::layout::PROGRESS_FILE;
use kimg_firstboot::pki::{ALWAYS, Key, Subject};
use kimg_firstboot::progress::{Event, Kind, printable};
use kimg_firstboot::remote::crypto;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use self::dhcp::{Client, Lease, Terms};
use self::hosts::{Host, Hosts};
use self::http::{Reply, Request};
use self::link::Link;
use crate::cluster;
use crate::format::pxe::{ARGUMENTS, Part};
use crate::problem::{self, Problem};

/// Each costs a thread.
const MAX_CLIENTS: usize = 1000;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The cluster file, whose `hosts` are served
    #[arg(long, value_name = "FILE")]
    cluster: PathBuf,
    /// The network interface on the hosts' link
    #[arg(long, value_name = "NAME")]
    interface: String,
    /// The port for boot files. Metadata has the next one
    #[arg(long, default_value_t = 8180, value_parser = clap::value_parser!(u16).range(1..65535))]
    port: u16,
    /// Also give each host its `address`, where there is no other DHCP server
    #[arg(long)]
    dhcp: bool,
    /// With --dhcp: the hosts' default gateway
    #[arg(long, value_name = "ADDRESS", requires = "dhcp")]
    router: Option<Ipv4Addr>,
    /// With --dhcp: a DNS server for the hosts
    #[arg(long, value_name = "ADDRESS", requires = "dhcp")]
    dns: Vec<Ipv4Addr>,
    /// A shell command that prints the secrets, such as `sops -d cluster.secrets.enc`
    #[arg(long, env = "KIMG_SECRETS_COMMAND", value_name = "COMMAND")]
    secrets_command: Option<String>,
}

struct Server {
    args: Args,
    link: Link,
    hosts: Hosts,
    /// Held open, so a later build changes nothing under a machine that is booting.
    files: BTreeMap<&'static str, File>,
    tls: Arc<ServerConfig>,
    /// What nodes are to trust for their metadata.
    authority: String,
    /// Whose script each address last took.
    names: Mutex<BTreeMap<IpAddr, DnsName>>,
    /// Those that have been reported as ignored.
    strangers: Mutex<BTreeSet<[u8; 6]>>,
}

/// `build` gives the folder of the `pxe` format. It is called once all else is known to be right.
pub fn run(args: Args, build: impl FnOnce() -> Result<PathBuf>) -> Result<!> {
    let settings = cluster::file::read(&args.cluster)?;
    let secrets = cluster::secrets::load(&args.cluster, args.secrets_command.as_deref())?;
    let link = Link::find(&args.interface)?;
    let [dhcp, proxy, tftp] =
        [dhcp::SERVER_PORT, dhcp::PROXY_PORT, tftp::PORT].map(|it| link.udp(it));
    let (dhcp, proxy, tftp) = (dhcp?, proxy?, tftp?);
    let (boot, seeds) = (link.tcp(args.port)?, link.tcp(args.port + 1)?);
    let server = Server {
        files: open_files(&build()?)?,
        tls: tls(&secrets, link.address)?.into(),
        authority: BASE64_URL_SAFE_NO_PAD.encode(secrets.agent_ca.certificate.der()?),
        hosts: Hosts::new(args.cluster.clone(), settings, secrets),
        names: Mutex::default(),
        strangers: Mutex::default(),
        link,
        args,
    };
    report(&server.args.interface, format!("serving at {}", server.web()));
    thread::scope(|scope| {
        scope.spawn(|| server.answer_dhcp(&dhcp, dhcp::SERVER_PORT));
        scope.spawn(|| server.answer_dhcp(&proxy, dhcp::PROXY_PORT));
        scope.spawn(|| for_each(datagrams(&tftp), |(it, from)| server.send_loader(&it, from)));
        scope.spawn(|| for_each(connections(&boot), |client| server.send_boot_file(&client)));
        for_each(connections(&seeds), |client| server.send_seed(client))
    })
}

fn open_files(folder: &Path) -> Result<BTreeMap<&'static str, File>> {
    let open = |part: Part| {
        let missing = || Problem::new("the image has no iPXE").hint("extend `kimg:metal` too");
        Ok((part.name(), File::open(folder.join(part.name())).with_context(missing)?))
    };
    Part::ALL.into_iter().map(open).collect()
}

fn tls(secrets: &Secrets, address: Ipv4Addr) -> Result<ServerConfig> {
    // A new machine's clock may show anything, and the key never leaves this process.
    let subject = Subject::server("kimg:serve", vec![address.to_string()]);
    let own = secrets.agent_ca.issue(&subject, Key::generate()?, ALWAYS)?;
    Ok(ServerConfig::builder_with_provider(crypto())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_single_cert(vec![own.certificate.der()?], own.key.der())?)
}

/// One line of the progress that the command prints.
fn report(who: &impl Display, what: impl Display) {
    let time = humantime::format_rfc3339_seconds(SystemTime::now());
    let _nobody_need_read_it =
        writeln!(std::io::stderr(), "{time}  {who:8}  {what}", who = who.to_string());
}

fn datagrams(socket: &UdpSocket) -> impl Iterator<Item = (Vec<u8>, SocketAddr)> {
    let mut buffer = [0; 1500];
    let receive = move || socket.recv_from(&mut buffer).map(|(len, it)| (buffer[..len].into(), it));
    std::iter::repeat_with(receive).flatten()
}

fn connections(listener: &TcpListener) -> impl Iterator<Item = TcpStream> {
    listener.incoming().flatten().filter(|client| {
        client
            .set_read_timeout(Some(PATIENCE))
            .and(client.set_write_timeout(Some(PATIENCE)))
            .is_ok()
    })
}

/// A client learns of a failure from the silence, and asks again.
fn for_each<T: Send>(
    clients: impl Iterator<Item = T>,
    answer: impl Fn(T) -> Result<()> + Sync,
) -> ! {
    let (tickets, answer) = (Arc::new(()), &answer);
    thread::scope(|scope| {
        for client in clients.filter(|_| Arc::strong_count(&tickets) <= MAX_CLIENTS) {
            let ticket = tickets.clone();
            scope.spawn(move || drop((answer(client), ticket)));
        }
    });
    unreachable!("a socket's clients have no end")
}

impl Server {
    fn web(&self) -> String {
        format!("http://{}:{}", self.link.address, self.args.port)
    }

    fn lease(&self, host: &Host) -> Option<Lease<'_>> {
        let address = host.entry.address.filter(|_| self.args.dhcp)?;
        Some(Lease {
            address,
            netmask: self.link.netmask,
            router: self.args.router,
            dns: &self.args.dns,
        })
    }

    fn answer_dhcp(&self, socket: &UdpSocket, port: u16) {
        for (packet, sender) in datagrams(socket) {
            let (Some(request), SocketAddr::V4(sender)) = (dhcp::Request::parse(&packet), sender)
            else {
                continue;
            };
            let (mac, client) = (request.mac(), request.client());
            let Some(host) = self.hosts.find(mac) else {
                let mut strangers = self.strangers.lock().unwrap();
                if client != Client::System
                    && strangers.len() < MAX_CLIENTS
                    && strangers.insert(mac.0)
                {
                    report(&mac, "wants to netboot, and is ignored: it is not among the hosts");
                }
                continue;
            };
            let terms =
                Terms { server: self.link.address, web: &self.web(), lease: self.lease(&host) };
            let news = match client {
                Client::System => None,
                _ if self.args.dhcp && terms.lease.is_none() => {
                    Some("has no `address` to be given")
                }
                Client::Foreign => Some("has firmware for which there is no loader"),
                Client::Bios if host.entry.install.is_some() => {
                    Some("netboots from a BIOS, which cannot boot an installed disk")
                }
                Client::Bios => Some("netboots from a BIOS"),
                Client::Uefi => Some("netboots from UEFI"),
                Client::UefiHttp => Some("netboots from UEFI, by HTTP"),
                Client::Ipxe => None,
            };
            news.filter(|_| port == dhcp::SERVER_PORT && request.is_discovery())
                .inspect(|it| report(&host.name, it));
            if let Some(reply) = request.answer(port, &terms) {
                let _it_asks_again = socket.send_to(&reply, request.reply_to(sender));
            }
        }
    }

    fn send_loader(&self, packet: &[u8], sender: SocketAddr) -> Result<()> {
        let read = tftp::Read::parse(packet).context("not a request to read")?;
        let loaders = [Part::BiosLoader, Part::UefiLoader].map(Part::name);
        let whole = |file: &File| {
            let mut bytes = vec![0; file.metadata()?.len() as usize];
            file.read_exact_at(&mut bytes, 0).map(|()| bytes)
        };
        let file = self.files.get(&*read.name).filter(|_| loaders.contains(&&*read.name));
        let client = UdpSocket::bind((self.link.address, 0))?;
        client.connect(sender)?;
        read.answer(&client, file.map(whole).transpose()?.as_deref())
    }

    fn send_boot_file(&self, mut client: &TcpStream) -> Result<()> {
        let (request, sender) = (Request::read(&mut client)?, client.peer_addr()?.ip());
        let name = request.path.trim_start_matches('/');
        if let Some(file) = self.files.get(name) {
            let host = self.names.lock().unwrap().get(&sender).cloned();
            host.filter(|_| name == Part::Root.name()).inspect(|it| report(it, "loads the image"));
            return request.answer_with_file(client, file);
        }
        let mac = name.strip_prefix("hosts/").and_then(|mac| mac.parse().ok());
        let Some((mac, host)) = mac.and_then(|mac| Some((mac, self.hosts.find(mac)?))) else {
            return request.answer(&mut client, Reply::Absent);
        };
        report(&host.name, format!("runs iPXE, at {sender}"));
        self.names.lock().unwrap().insert(sender, host.name);
        let (address, port) = (self.link.address, self.args.port + 1);
        let seed =
            format!("s=https://{address}:{port}/{}/;ca={}", hex::encode(mac.0), self.authority);
        let (web, script) = (self.web(), Part::Script.name());
        let script = format!("#!ipxe\nset {ARGUMENTS} ds=nocloud;{seed}\nchain {web}/{script}\n");
        request.answer(&mut client, Reply::Text(script))
    }

    fn send_seed(&self, client: TcpStream) -> Result<()> {
        let mut client = StreamOwned::new(ServerConnection::new(self.tls.clone())?, client);
        let request = Request::read(&mut client)?;
        let (mac, file) = request.path.trim_start_matches('/').split_once('/').unwrap_or_default();
        let reply = match mac.parse().ok().and_then(|mac| self.hosts.find(mac)) {
            None => Reply::Absent,
            Some(host) if file == PROGRESS_FILE => {
                Event::parse(&request.body).inspect(|event| show(&host.name, event));
                Reply::Text(String::new())
            }
            Some(host) => {
                let reply =
                    self.hosts.seed(&host, file, request.claim.as_deref(), self.lease(&host));
                reply.inspect_err(|error| report(&host.name, problem::render(error)))?
            }
        };
        request.answer(&mut client, reply)
    }
}

fn show(host: &DnsName, Event { step, kind, text }: &Event) {
    let step = printable(step);
    match kind {
        Kind::Started => {}
        Kind::Done => report(host, step),
        Kind::Waiting => report(host, format!("{step}: waiting for {text}")),
        Kind::Note | Kind::Log => report(host, format!("{step}: {text}")),
        Kind::Failed => report(host, format!("{step} failed: {text}")),
    }
}
