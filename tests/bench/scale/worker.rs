//! A simulated worker. It asks of the API what a kubelet does to join, and answers as an agent.

use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use kimg_firstboot::config::{Role, Secrets};
use kimg_firstboot::remote::{self, Payload, Server};
use rcgen::DnType::{CommonName, OrganizationName};
use rcgen::{CertificateParams, DistinguishedName, KeyPair};
use serde_json::{Value, json};
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

const API: &str = "https://10.0.2.15:6443";
const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

struct Client {
    agent: ureq::Agent,
    /// Empty for one that has a certificate.
    authorization: String,
}

impl Client {
    fn new(secrets: &Secrets, own: Option<ClientCert>) -> Self {
        let token = own.is_none().then(|| format!("Bearer {}", secrets.keys.join_token.text()));
        let ca = Certificate::from_pem(secrets.ca.certificate.pem().as_ref()).unwrap();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(remote::crypto())
            .root_certs(RootCerts::new_with_certs(&[ca]))
            .client_cert(own);
        let agent = ureq::Agent::config_builder().proxy(None).tls_config(tls.build()).build();
        Self { agent: agent.new_agent(), authorization: token.unwrap_or_default() }
    }

    /// A server that is swamped says when to come back.
    fn insist<T>(&self, request: impl Fn() -> Result<T, ureq::Error>) -> T {
        loop {
            match request() {
                Err(ureq::Error::StatusCode(429)) => {
                    thread::sleep(std::time::Duration::from_secs(1))
                }
                reply => return reply.unwrap(),
            }
        }
    }

    fn create(&self, path: &str, object: Value) {
        let post =
            || self.agent.post(format!("{API}{path}")).header("Authorization", &self.authorization);
        let mut reply =
            self.insist(|| post().content_type("application/json").send(object.to_string()));
        reply.body_mut().read_to_vec().unwrap();
    }

    /// Asks for a certificate, and waits until it is approved and signed.
    fn obtain(&self, node: &str, hosts: Vec<String>, key: &KeyPair) -> Vec<u8> {
        let (signer, usage) = match hosts[..] {
            [] => ("kube-apiserver-client-kubelet", "client"),
            _ => ("kubelet-serving", "server"),
        };
        let mut params = CertificateParams::new(hosts).unwrap();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(OrganizationName, "system:nodes");
        params.distinguished_name.push(CommonName, format!("system:node:{node}"));
        let request = BASE64_STANDARD.encode(params.serialize_request(key).unwrap().pem().unwrap());
        let (name, usages) =
            (format!("{node}-{usage}"), ["digital signature".into(), format!("{usage} auth")]);
        let spec = json!({ "request": request, "signerName": format!("kubernetes.io/{signer}"), "usages": usages });
        self.create(REQUESTS, json!({ "metadata": { "name": name }, "spec": spec }));

        let url = format!(
            "{API}{REQUESTS}?watch=1&resourceVersion=0&fieldSelector=metadata.name%3D{name}"
        );
        let events = self
            .insist(|| self.agent.get(&url).header("Authorization", &self.authorization).call());
        let certificate =
            BufReader::new(events.into_body().into_reader()).lines().find_map(|line| {
                let event: Value = serde_json::from_str(&line.unwrap()).unwrap();
                assert_ne!(event["object"]["status"]["conditions"][0]["type"], "Denied", "{event}");
                BASE64_STANDARD.decode(event["object"]["status"]["certificate"].as_str()?).ok()
            });
        certificate.expect("the watch lasts until it is signed")
    }
}

fn name_of(address: IpAddr) -> String {
    format!("simulated-{address}").replace('.', "-")
}

pub fn join(secrets: &Secrets, address: Ipv4Addr) {
    let (name, key) = (name_of(address.into()), KeyPair::generate().unwrap());
    let certificate = Client::new(secrets, None).obtain(&name, Vec::new(), &key);
    let own = ClientCert::new_with_certs(
        &[Certificate::from_pem(&certificate).unwrap()],
        PrivateKey::from_pem(key.serialize_pem().as_ref()).unwrap(),
    );
    let kubelet = Client::new(secrets, Some(own));
    // A real Node lists its images, which make up most of its size.
    let images =
        (0..30).map(|it| json!({ "names": [format!("registry.example/app{it}@sha256:{it:064}")] }));
    let status = json!({
        "addresses": [{ "type": "InternalIP", "address": address }],
        "conditions": [{ "type": "Ready", "status": "True" }],
        "images": Vec::from_iter(images),
    });
    kubelet.create("/api/v1/nodes", json!({ "metadata": { "name": name }, "status": status }));
    kubelet.obtain(&name, vec![name.clone(), address.to_string()], &key);
}

/// Goes on answering at every address of this network, as the worker that has it.
pub fn answer_operators(secrets: &Secrets) {
    let server = Arc::new(Server::new(&Role::worker(secrets)).unwrap());
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, remote::PORT)).unwrap();
    let image = json!({ "id": "0".repeat(12), "description": { "name": "lab", "arch": "amd64", "versions": {} } });
    let healthy = json!({
        "pool": "worker", "boot_id": "", "is_retired": false, "refusals": [], "overridden": [], "nodes": [],
        "revision": 0, "certificates_end": null, "last_backup": null,
        "slots": { "running": image, "can_go_back": false, "is_on_trial": false, "failed": [] },
    });
    thread::spawn(move || {
        for caller in listener.incoming().flatten() {
            let (server, mut status) = (server.clone(), healthy.clone());
            status["name"] = name_of(caller.local_addr().unwrap().ip()).into();
            thread::spawn(move || server.answer(caller, |_| Ok((status, Payload::default()))));
        }
    });
}
