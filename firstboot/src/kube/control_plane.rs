//! The API server, the controller manager and the scheduler.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use kimg_firstboot::config::{API_PORT, Component, Secrets, Settings, Span, Store};
use kimg_firstboot::kubeconfig::ADMINS;
use kimg_firstboot::pki::{Key, Subject};
use serde_json::json;
use time::Duration;

use super::{Server, kubeconfig, plan_client};
use crate::etcd;
use crate::node::{Ca, Node, PKI};
use crate::plan::Content::{Private, Public};
use crate::plan::{CommandLine, Plan};
use crate::system::{self, PRIVATE};

const FRONT_PROXY_CLIENT: &str = "front-proxy-client";

pub fn plan(plan: &mut Plan, node: &Node, secrets: &Secrets) {
    for ca in [Ca::Kubernetes, Ca::Etcd, Ca::FrontProxy] {
        let certificate = ca.of(secrets).certificate.pem();
        plan.file(ca.files().certificate, Public(certificate.into()));
    }
    let signing_key = secrets.keys.service_account[0].pem();
    let signing_key = plan.file(format!("{PKI}/sa.key"), Private(signing_key.into()));
    api_server(plan, node, secrets, &signing_key);
    audit(plan, &node.config.cluster);
    controller_manager(plan, node, secrets, &signing_key);
    controller(plan, node, Component::KubeScheduler, "scheduler");
}

pub fn write_admin_kubeconfig(node: &Node) -> Result<()> {
    let admin = Subject::client("admin").in_group(ADMINS);
    let admin =
        node.issue(Ca::Kubernetes, &admin, Key::generate()?, node.certificate_lifetime())?;
    let text = kubeconfig(node, Server::Any).embedding("admin", &admin);
    system::write("/etc/kubernetes/admin.conf", text, PRIVATE)
}

fn api_server(plan: &mut Plan, node: &Node, secrets: &Secrets, signing_key: &str) {
    let cluster = &node.config.cluster;
    let hosts = [node.own_hosts(), shared_api_hosts(cluster)].concat();
    let serving = Subject::server("kube-apiserver", hosts);
    let serving = plan.certificate("apiserver", Ca::Kubernetes, serving);
    let to_etcd = Subject::client("kube-apiserver-etcd-client");
    let to_etcd = plan.certificate("apiserver-etcd-client", Ca::Etcd, to_etcd);
    // The API server looks for new ones of these only every five minutes.
    let mut client =
        |name, ca, user| plan.lasting_certificate(name, ca, Subject::client(user), Duration::HOUR);
    let to_kubelet =
        client("apiserver-kubelet-client", Ca::Kubernetes, "kube-apiserver-kubelet-client");
    let to_extensions = client(FRONT_PROXY_CLIENT, Ca::FrontProxy, FRONT_PROXY_CLIENT);
    let verifying_key = Public(secrets.keys.service_account.iter().map(Key::public_pem).collect());
    let verifying_key = plan.file(format!("{PKI}/sa.pub"), verifying_key);
    let encryption = plan.file("/etc/kubernetes/encryption.json", Private(encryption(secrets)));
    let authentication =
        plan.file("/etc/kubernetes/authentication.json", Public(authentication(cluster)));

    let command = plan.command(Component::KubeApiserver);
    if cluster.events_etcd {
        let servers = etcd::servers(cluster, Store::Events).join(";");
        command.flag("etcd-servers-overrides", format!("/events#{servers}"));
    }
    command
        .flag("advertise-address", node.link.address)
        .flag("secure-port", API_PORT)
        .flag("tls-cert-file", serving.certificate)
        .flag("tls-private-key-file", serving.key)
        .flag("client-ca-file", Ca::Kubernetes.files().certificate)
        .flag("authentication-config", authentication)
        .flag("enable-bootstrap-token-auth", true)
        .flag("authorization-mode", "Node,RBAC")
        .flag("enable-admission-plugins", "NodeRestriction")
        .flag("allow-privileged", true)
        .flag("profiling", false)
        .flag("service-cluster-ip-range", cluster.list_ranges(|it| it.services))
        .flag("encryption-provider-config", encryption)
        .flag("etcd-servers", etcd::servers(cluster, Store::Main).join(","))
        .flag("etcd-cafile", Ca::Etcd.files().certificate)
        .flag("etcd-certfile", to_etcd.certificate)
        .flag("etcd-keyfile", to_etcd.key)
        .flag("kubelet-certificate-authority", Ca::Kubernetes.files().certificate)
        .flag("kubelet-client-certificate", to_kubelet.certificate)
        .flag("kubelet-client-key", to_kubelet.key)
        .flag("kubelet-preferred-address-types", "InternalIP")
        .flag("proxy-client-cert-file", to_extensions.certificate)
        .flag("proxy-client-key-file", to_extensions.key)
        .flag("requestheader-client-ca-file", Ca::FrontProxy.files().certificate)
        .flag("requestheader-allowed-names", FRONT_PROXY_CLIENT)
        .flag("requestheader-username-headers", "X-Remote-User")
        .flag("requestheader-group-headers", "X-Remote-Group")
        .flag("requestheader-extra-headers-prefix", "X-Remote-Extra-")
        .flag("service-account-issuer", format!("https://{API_NAME}.{}", cluster.dns_domain))
        .flag("service-account-key-file", verifying_key)
        .flag("service-account-signing-key-file", signing_key)
        // Open watches would otherwise hold up every reboot for a minute.
        .flag("shutdown-watch-termination-grace-period", "2s");
}

const API_NAME: &str = "kubernetes.default.svc";

/// The names and addresses that every API server's certificate has.
pub fn shared_api_hosts(cluster: &Settings) -> Vec<String> {
    let listed = cluster.control_plane.iter().chain(&cluster.extra_names);
    let mut hosts: Vec<_> = listed.map(ToString::to_string).collect();
    hosts.extend([cluster.endpoint().host.to_string(), cluster.api_service().to_string()]);
    hosts.extend(cluster.floating_address.map(|address| address.to_string()));
    hosts.extend(["kubernetes", "kubernetes.default", API_NAME].map(String::from));
    hosts.push(format!("{API_NAME}.{}", cluster.dns_domain));
    hosts.sort();
    hosts.dedup();
    hosts
}

fn authentication(cluster: &Settings) -> String {
    let health_checks = ["/healthz", "/livez", "/readyz"].map(|path| json!({ "path": path }));
    let config = json!({
        "apiVersion": "apiserver.config.k8s.io/v1beta1",
        "kind": "AuthenticationConfiguration",
        "anonymous": { "enabled": true, "conditions": health_checks },
        "jwt": cluster.oidc,
    });
    config.to_string()
}

fn audit(plan: &mut Plan, cluster: &Settings) {
    if cluster.audit.is_empty() {
        return;
    }
    let policy =
        json!({ "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": cluster.audit });
    let policy = plan.file("/etc/kubernetes/audit-policy.json", Public(policy.to_string()));
    plan.command(Component::KubeApiserver)
        .flag("audit-policy-file", policy)
        .flag("audit-log-path", "/var/log/kubernetes/audit.log")
        // The log shares a partition with etcd.
        .flag("audit-log-maxsize", 50)
        .flag("audit-log-maxbackup", 3);
}

fn encryption(secrets: &Secrets) -> String {
    let keys = secrets.keys.encryption.iter();
    let keys =
        keys.map(|key| json!({"name": key.name, "secret": BASE64_STANDARD.encode(key.secret)}));
    let provider = json!({ "secretbox": { "keys": keys.collect::<Vec<_>>() } });
    let config = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{ "resources": ["secrets"], "providers": [provider] }],
    });
    config.to_string()
}

fn controller_manager(plan: &mut Plan, node: &Node, secrets: &Secrets, signing_key: &str) {
    let (cluster, ca) = (&node.config.cluster, Ca::Kubernetes.files());
    plan.file(&ca.key, Private(secrets.ca.key.pem().into()));
    let command = controller(plan, node, Component::KubeControllerManager, "controller-manager");
    for family in cluster.families() {
        command.flag(&format!("node-cidr-mask-size-ipv{}", family.version()), family.node_prefix());
    }
    command
        .flag("cluster-name", &cluster.name)
        .flag("allocate-node-cidrs", true)
        .flag("cluster-cidr", cluster.list_ranges(|it| it.pods))
        .flag("service-cluster-ip-range", cluster.list_ranges(|it| it.services))
        .flag("root-ca-file", &ca.certificate)
        .flag("cluster-signing-cert-file", &ca.certificate)
        .flag("cluster-signing-key-file", &ca.key)
        // These are dated back by five minutes, and kubelets renew them by their whole span.
        .flag(
            "cluster-signing-duration",
            format!("{}s", cluster.certificate_lifetime.max(Span::HOUR).0),
        )
        .flag("service-account-private-key-file", signing_key)
        .flag("use-service-account-credentials", true)
        .flag("flex-volume-plugin-dir", "/var/lib/kubelet/volumeplugins")
        // Each controller gets an account and a token before any starts: seconds, at the default rate.
        .flag("kube-api-qps", 200)
        .flag("kube-api-burst", 400);
}

/// What the controller manager and the scheduler have in common.
fn controller<'a>(
    plan: &'a mut Plan,
    node: &Node,
    component: Component,
    name: &str,
) -> &'a mut CommandLine {
    let kubeconfig =
        plan_client(plan, node, Server::Own, name, Subject::client(format!("system:{component}")));
    // Given no certificate, each would first spend time on RSA keys for one of its own.
    let serving = Subject::server(component.to_string(), node.own_hosts());
    let serving = plan.certificate(name, Ca::Kubernetes, serving);
    plan.command(component)
        .flag("kubeconfig", &kubeconfig)
        .flag("authentication-kubeconfig", &kubeconfig)
        .flag("authorization-kubeconfig", &kubeconfig)
        .flag("authentication-skip-lookup", true)
        .flag("client-ca-file", Ca::Kubernetes.files().certificate)
        .flag("bind-address", "127.0.0.1")
        .flag("tls-cert-file", serving.certificate)
        .flag("tls-private-key-file", serving.key)
        .flag("profiling", false)
        .flag("leader-elect", !node.is_alone())
}
