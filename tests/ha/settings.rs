//! Settings that lead a cluster to other servers.

use std::fs;
use std::process::Stdio;

use kimg_tests::{assert_has, attempt, shell};

use kimg_tests::node::Node;

/// Writes an issuer's certificate and pages, and prints a token that it has signed for `ada`.
const ISSUER: &str = r#"
    encode() { basenc --base64url -w0 | tr -d =; }
    openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out certificate -subj /CN=issuer \
        -addext subjectAltName=IP:127.0.0.1
    url=https://127.0.0.1:9443; mkdir .well-known
    printf '{"issuer":"%s","jwks_uri":"%s/keys"}' $url $url >.well-known/openid-configuration
    modulus=$(openssl rsa -in key -noout -modulus | cut -d= -f2 | basenc -d --base16 | encode)
    printf '{"keys":[{"kty":"RSA","e":"AQAB","n":"%s"}]}' $modulus >keys
    claims=$(printf '{"iss":"%s","aud":"lab","sub":"ada","exp":4000000000}' $url | encode)
    signed=$(printf '{"alg":"RS256"}' | encode).$claims
    echo $signed.$(printf %s $signed | openssl dgst -sha256 -sign key | encode)
"#;

#[test]
fn oidc_audit_and_proxy_settings_take_effect() {
    let folder = tempfile::tempdir().unwrap();
    let token = shell(folder.path(), ISSUER);
    let ca = fs::read_to_string(folder.path().join("certificate")).unwrap();
    let settings = format!(
        "proxy.url = 'http://127.0.0.1:3128'\n\
         audit = [{{ level = 'Metadata', users = ['sso:ada'] }}]\n[[oidc]]\n\
         issuer = {{ url = 'https://127.0.0.1:9443', audiences = ['lab'], certificateAuthority = {ca:?} }}\n\
         claimMappings.username = {{ claim = 'sub', prefix = 'sso:' }}"
    );
    let cluster = Node::configured("kimg:lab", &settings, "", "--workers 0");

    let serve = "timeout 300 openssl s_server -quiet -WWW -accept 127.0.0.1:9443 -cert certificate -key key";
    let mut issuer = cluster.enter("--net");
    issuer.args(serve.split(' ')).current_dir(&folder).stdout(Stdio::null()).stderr(Stdio::null());
    let mut issuer = issuer.spawn().unwrap();
    let as_ada = format!(
        "kubectl -s https://127.0.0.1:6443 --certificate-authority /etc/kubernetes/pki/ca.crt --token {token} auth whoami"
    );
    let said =
        cluster.eventually(|| attempt(cluster.enter("--all").args(["/bin/sh", "-c", &as_ada])));
    shell(folder.path(), &format!("kill {}", issuer.id()));
    issuer.wait().unwrap();
    assert_has(&said, "sso:ada");
    assert_has(&cluster.shell("cat /var/log/kubernetes/audit.log"), r#""username":"sso:ada""#);

    // Nothing listens at the proxy's address, so a pull that goes there says so.
    cluster.start_web();
    for (pod, registry, outcome) in [
        ("far", "registry.invalid", "proxyconnect tcp: dial tcp 127.0.0.1:3128"),
        ("near", "10.0.2.15:5000", "dial tcp 10.0.2.15:5000"),
    ] {
        cluster.kubectl(&format!("run {pod} --image={registry}/a:1"));
        cluster.eventually(|| {
            let events = cluster.kubectl(&format!("events --for pod/{pod}"));
            events.contains(outcome).then_some(()).ok_or(events)
        });
    }
}
