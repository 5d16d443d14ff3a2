//! Clusters of several container nodes, and what befalls them. These tests need root.

use std::fs;
use std::process::Stdio;
use std::sync::{Arc, Mutex, mpsc};

use kimg_tests::node::{BUSYBOX, Node};
use kimg_tests::{assert_has, attempt, shell, succeed};
use serde_json::{Value, json};

const CONTROL_PLANES: [&str; 3] = ["cp1", "cp2", "cp3"];
const ADDRESSES: [&str; 3] = ["10.0.2.15", "10.0.2.16", "10.0.2.17"];
const IDENTITY: &str = "get namespace kube-system -o jsonpath={.metadata.uid}";

fn start(options: &str) -> Node {
    Node::container("kimg:lab", &options.split(' ').collect::<Vec<_>>())
}

fn ask(cluster: &Node, words: &str) -> String {
    cluster.eventually(|| attempt(&mut cluster.kubectl_command(words)))
}

/// Starts a pod and a Service, both called after their node, which tell a caller its address.
fn serve_on(cluster: &Node, node: &str) {
    let page = r#"printf '#!/bin/sh\necho\necho $REMOTE_ADDR\n' >/cgi-bin/who"#;
    let script =
        format!("mkdir /cgi-bin; {page}; chmod +x /cgi-bin/who; httpd -f -h / -p 0.0.0.0:80");
    let place = json!({ "spec": { "nodeName": node } });
    let run = format!("run on-{node} --image={BUSYBOX} --port=80 --expose --overrides={place}");
    succeed(cluster.kubectl_command(&run).args(["--command", "--", "sh", "-c", &script]));
}

fn assert_reaches(cluster: &Node, from: &str, to: &str) {
    let address = |node| {
        ask(cluster, &format!("wait --for=condition=Ready pod/on-{node}"));
        ask(cluster, &format!("get pod on-{node} -o jsonpath={{.status.podIP}}"))
    };
    for target in [address(to), format!("on-{to}")] {
        let fetch = format!("exec on-{from} -- busybox timeout 5 wget -qO- {target}/cgi-bin/who");
        assert_eq!(ask(cluster, &fetch), address(from));
    }
}

/// As etcd itself has them.
fn assert_three_voters(cluster: &Node) {
    let pki = cluster.folder_of("cp1/state/changes/etc/kubernetes/pki/etcd");
    let mut curl = cluster.enter("--net");
    curl.current_dir(pki).args(["curl", "-s", "--noproxy", "*", "-d{}", "--cacert", "ca.crt"]);
    curl.args(
        "--cert peer.crt --key peer.key https://127.0.0.1:2379/v3/cluster/member/list".split(' '),
    );
    let list: Value = serde_json::from_str(&succeed(&mut curl)).unwrap();
    let members = list["members"].as_array().unwrap();
    assert!(members.len() == 3 && members.iter().all(|it| it["isLearner"].is_null()), "{list}");
}

/// Cuts a control plane's power under a writing client, then brings it back with an empty disk.
fn lose_and_replace(cluster: &Node, victim: usize) {
    let acknowledged = Arc::new(Mutex::new(Vec::new()));
    let body = cluster.folder_of("write.json");
    fs::write(&body, r#"{"metadata": {"generateName": "write-"}}"#).unwrap();
    let create = "create --request-timeout=3s --raw /api/v1/namespaces/default/configmaps -f";
    let mut create = cluster.kubectl_command(create);
    create.arg(body);
    let (written, (keep_writing, wanted)) = (acknowledged.clone(), mpsc::channel::<()>());
    let writer = std::thread::spawn(move || {
        while wanted.try_recv() == Err(mpsc::TryRecvError::Empty) {
            let object = attempt(&mut create).map(|it| serde_json::from_str::<Value>(&it).unwrap());
            written.lock().unwrap().extend(object.map(|it| it["metadata"]["name"].clone()));
        }
    });
    let await_more_writes = || {
        let goal = acknowledged.lock().unwrap().len() + 10;
        let is_reached = || acknowledged.lock().unwrap().len() >= goal;
        cluster.eventually(|| is_reached().then_some(()).ok_or("writes have stopped".into()));
    };

    await_more_writes();
    cluster.wipe(CONTROL_PLANES[victim]);
    await_more_writes();
    drop(keep_writing);
    writer.join().unwrap();
    for worker in ["w1", "w2"] {
        let renewal =
            format!("get -n kube-node-lease lease/{worker} -o jsonpath={{.spec.renewTime}}");
        let before = ask(cluster, &renewal);
        let is_renewed = || ask(cluster, &renewal) != before;
        cluster.eventually(|| is_renewed().then_some(()).ok_or(format!("{worker} is silent")));
    }
    cluster.await_trouble(ADDRESSES[victim], "absent");

    cluster.switch_on(CONTROL_PLANES[victim]);
    cluster.await_health(3, 2);
    assert_three_voters(cluster);
    let stored = cluster.shell_on(
        CONTROL_PLANES[victim],
        "kubectl --kubeconfig /etc/kubernetes/admin.conf -s https://127.0.0.1:6443 get cm -o name",
    );
    for name in acknowledged.lock().unwrap().iter() {
        assert_has(&stored, name.as_str().unwrap());
    }
}

fn survives_the_loss_of(victims: &[usize]) {
    let cluster = start("--control-planes 3 --workers 2");
    cluster.await_health(3, 2);
    ["w1", "w2", "cp2"].into_iter().for_each(|node| serve_on(&cluster, node));
    assert_reaches(&cluster, "w1", "w2");
    assert_reaches(&cluster, "cp2", "w1");

    let ready_since =
        r#"get nodes w1 w2 -o jsonpath={..conditions[?(@.type=="Ready")].lastTransitionTime}"#;
    let before = ask(&cluster, ready_since);
    victims.iter().for_each(|&victim| lose_and_replace(&cluster, victim));
    assert_eq!(ask(&cluster, ready_since), before);
    assert_reaches(&cluster, "w2", "w1");
}

#[test]
fn five_nodes_carry_pods_and_survive_the_loss_of_a_control_plane() {
    survives_the_loss_of(&[0]);
}

#[test]
#[ignore = "slow: replaces three control planes in turn"]
fn every_founder_can_be_replaced() {
    survives_the_loss_of(&[2, 1, 0]);
}

#[test]
fn no_wipe_brings_about_a_second_cluster() {
    let cluster = start("--control-planes 3");
    let identity = ask(&cluster, IDENTITY);
    let assert_no_etcd_on = |node| assert_eq!(cluster.shell_on(node, "ls /var/lib/etcd"), "");
    assert_has(&cluster.operate("found --yes").unwrap_err(), "belongs to a cluster already");

    // The wiped are a majority, hear each other, and hold a permit. The survivor is cut off.
    ["cp2", "cp3"].into_iter().for_each(|node| cluster.wipe(node));
    let routes = "blackhole 10.0.2.16/31";
    cluster.shell_on("cp1", &format!("ip route add {routes}"));
    ["cp2", "cp3"].into_iter().for_each(|node| cluster.switch_on(node));
    ADDRESSES[1..].iter().for_each(|at| cluster.await_trouble(at, "for 10.0.2.15 to answer"));
    cluster.shell_on("cp1", &format!("ip route delete {routes}"));
    for address in ADDRESSES {
        cluster.await_trouble(address, "10.0.2.16, 10.0.2.17 lost the cluster's data");
    }
    ["cp2", "cp3"].into_iter().for_each(assert_no_etcd_on);

    // The recovery in docs/cluster.md shows that the survivor's data is whole.
    let manual = include_str!("../docs/cluster.md").split_once("## Losing the quorum").unwrap().1;
    cluster.shell_on("cp1", manual.split("```").nth(1).unwrap().trim_start_matches("sh"));
    cluster.await_health(3, 0);
    assert_three_voters(&cluster);
    assert_eq!(ask(&cluster, IDENTITY), identity);
}

#[test]
fn after_the_permit_only_the_operator_founds() {
    let cluster = start("--control-planes 3 --workers 1 --off cp1 --off cp2 --off cp3 --off w1");
    let end_permit =
        "sed -i 's/found_until: .*/found_until: 2020-01-01T00:00:00Z/' */seed/user-data";
    shell(&cluster.folder_of(""), end_permit);

    cluster.switch_on("w1");
    cluster.eventually(|| {
        let said = cluster.operate("status --node 10.0.2.18").unwrap_err();
        said.contains("joining: waiting for an API server").then_some(()).ok_or(said)
    });
    cluster.switch_on("cp3");
    cluster.await_trouble(ADDRESSES[2], "for 10.0.2.15, 10.0.2.16 to answer");
    assert_has(&cluster.operate("logs cp3").unwrap(), "kimg: founding: started");
    cluster.switch_on("cp1");
    cluster.await_trouble(ADDRESSES[0], "for 10.0.2.16 to answer");
    assert_has(&cluster.operate("found --yes").unwrap_err(), "10.0.2.16 may hold a cluster");
    cluster.switch_on("cp2");
    ADDRESSES.iter().for_each(|at| cluster.await_trouble(at, "run `kimg cluster found`"));
    assert_has(&cluster.operate("found").unwrap_err(), "add --yes");
    CONTROL_PLANES.iter().for_each(|it| assert_eq!(cluster.shell_on(it, "ls /var/lib/etcd"), ""));

    assert!(cluster.log().matches("founding: failed").count() < 100, "no pause between attempts");

    cluster.operate("found --yes").unwrap();
    cluster.await_health(3, 1);
    assert_has(&cluster.operate("logs w1 kubelet -n 10000").unwrap(), "Successfully registered");
}

#[test]
fn a_worker_has_its_pool_and_no_identity_but_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let settings = "name = 'test'\ncontrol_plane = ['192.0.2.1']\n[pools.worker]\n\
                    labels.disk = 'ssd'\nkubelet.maxPods = 42\n\
                    taints = [{ key = 'own', value = 'ml', effect = 'NoSchedule' }]\n\
                    [pools.control-plane]\ntaints = [{ key = 'own', effect = 'PreferNoSchedule' }]";
    fs::write(folder.path().join("cluster.toml"), settings).unwrap();
    fs::write(folder.path().join("more"), "#cloud-config\npackages: [vim]").unwrap();
    let files = format!("--cluster {0}/cluster.toml --user-data {0}/more", folder.path().display());
    let cluster = start(&format!("--workers 1 {files}"));
    let fields =
        r#"{.metadata.labels.disk},{.status.capacity.pods},{..taints[?(@.key=="own")].effect}"#;
    let pool_of = |node| cluster.kubectl(&format!("get node {node} -o jsonpath={fields}"));
    assert_eq!(["w1", "cp1"].map(pool_of), ["ssd,42,NoSchedule", ",110,PreferNoSchedule"]);

    let user_data = cluster.operate("user-data --role worker").unwrap();
    assert!(!user_data.contains("PRIVATE KEY") && !user_data.contains("encryption"));
    let keys = cluster
        .shell_on("w1", "grep -rlI 'PRIVATE KEY' /etc/kubernetes /var/lib/kimg /var/lib/kubelet");
    assert!(keys.lines().all(|path| path.starts_with("/var/lib/kubelet/pki/kubelet-")), "{keys}");
    let token = user_data.split_once("join_token: ").unwrap().1.lines().next().unwrap();
    let seen = cluster.shell_on("w1", "journalctl --all -o export; cat /proc/[0-9]*/cmdline || :");
    assert!(!(seen + &cluster.log()).contains(&token[7..]));

    // What becomes of a request that is made with the token alone.
    let request = |name: &str| {
        let new_key =
            "openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key";
        let subject = format!("-subj /O=system:nodes/CN=system:node:{name} | base64 -w0");
        let spec = json!({
            "request": shell(folder.path(), &format!("{new_key} {subject}")),
            "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
            "usages": ["digital signature", "client auth"],
        });
        let kind = ("certificates.k8s.io/v1", "CertificateSigningRequest");
        let csr = json!({ "apiVersion": kind.0, "kind": kind.1, "metadata": { "name": name }, "spec": spec });
        let kubectl = "kubectl --kubeconfig /etc/kubernetes/bootstrap-kubelet.conf";
        let refused = format!("if {kubectl} get nodes || {kubectl} get secrets -A; then false; fi");
        cluster.shell_on(
            "w1",
            &format!("echo '{csr}' | {kubectl} create --validate=false -f -; {refused}"),
        );
    };
    // Requests are judged in the order of their names, so the last one's outcome follows the others'.
    ["cp1", "w1", "w2"].into_iter().for_each(request);
    ask(&cluster, "wait --for=condition=Approved csr/w2");
    let outcome =
        |name| cluster.kubectl(&format!("get csr {name} -o jsonpath={{..conditions[*].type}}"));
    assert_eq!(["cp1", "w1"].map(outcome), ["Denied", ""]);

    cluster.cut_power("w1");
    cluster.await_trouble("10.0.2.16", "absent");
    cluster.switch_on("w1");
    cluster.await_health(1, 1);
    let status = cluster.eventually(|| cluster.operate("status"));
    assert!(status.lines().any(|it| it.starts_with("note: 10.0.2.16") && it.contains("packages")));
}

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
        "name = 'test'\ncontrol_plane = ['192.0.2.1']\nproxy.url = 'http://127.0.0.1:3128'\n\
         audit = [{{ level = 'Metadata', users = ['sso:ada'] }}]\n[[oidc]]\n\
         issuer = {{ url = 'https://127.0.0.1:9443', audiences = ['lab'], certificateAuthority = {ca:?} }}\n\
         claimMappings.username = {{ claim = 'sub', prefix = 'sso:' }}"
    );
    fs::write(folder.path().join("cluster.toml"), settings).unwrap();
    let cluster = start(&format!("--cluster {}/cluster.toml", folder.path().display()));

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

#[test]
#[ignore = "slow: five control planes"]
fn five_control_planes_found_together_and_two_are_replaced_at_once() {
    let cluster = start("--control-planes 5");
    let identity = ask(&cluster, IDENTITY);
    ["cp1", "cp4"].into_iter().for_each(|node| cluster.wipe(node));
    ["cp1", "cp4"].into_iter().for_each(|node| cluster.switch_on(node));
    cluster.await_health(5, 0);
    assert_eq!(ask(&cluster, IDENTITY), identity);
}

#[test]
#[ignore = "slow: restarts the agents at every step"]
fn agents_that_are_killed_at_every_step_still_form_the_cluster() {
    let cluster = start("--control-planes 3 --workers 1 --off cp2 --off cp1 --off cp3 --off w1");
    let kill_at_each_new_step = r#"
        until test -S /run/systemd/journal/stdout -a -S /run/systemd/private; do sleep 0.05; done
        seen=; journalctl --follow --no-tail -o cat -u kimg-firstboot | while read -r _ step event _; do
            case "$event $seen" in started*" $step"*) continue;; started*) ;; *) continue;; esac
            seen="$seen $step"; systemctl kill --signal KILL kimg-firstboot || :
            if test $step = ready:; then echo $seen; kill $(cat /proc/$$/task/*/children); fi
        done || :"#;
    std::thread::scope(|scope| {
        for (node, step) in
            [("cp1", "etcd:"), ("cp2", "etcd:"), ("cp3", "etcd:"), ("w1", "joining:")]
        {
            cluster.switch_on(node);
            let cluster = &cluster;
            scope.spawn(move || assert_has(&cluster.shell_on(node, kill_at_each_new_step), step));
        }
    });
    cluster.await_health(3, 1);
    assert_three_voters(&cluster);
    ["w1", "cp1"].into_iter().for_each(|node| serve_on(&cluster, node));
    assert_reaches(&cluster, "w1", "cp1");
}
