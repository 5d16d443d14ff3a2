//! Clients that go on while the cluster changes under them.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use kimg_tests::node::{BUSYBOX, Node};
use kimg_tests::{assert_has, attempt};
use serde_json::json;

/// Repeats `request` until `work` ends, and gives what it said each time.
pub fn during<T: Send>(mut request: impl FnMut(usize) -> T + Send, work: impl FnOnce()) -> Vec<T> {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let client = scope.spawn(|| {
            let numbers = (0..).take_while(|_| !is_over.load(Ordering::Relaxed));
            numbers
                .map(|number| (request(number), thread::sleep(Duration::from_millis(400))).0)
                .collect()
        });
        let stop = Stop(&is_over);
        work();
        drop(stop);
        client.join().unwrap()
    })
}

/// Each write is retried as client-go would, and all must be there afterwards.
pub fn while_writing(cluster: &Node, work: impl FnOnce()) {
    let write = |number| {
        let (create, began) =
            (format!("create --request-timeout=5s configmap w-{number}"), Instant::now());
        loop {
            match attempt(&mut cluster.kubectl_command(&create)) {
                Err(said) if !said.contains("already exists") => {
                    assert!(began.elapsed().as_secs() < 60, "{said}")
                }
                _ => return began.elapsed(),
            }
        }
    };
    let waits = during(write, work);
    let stored = cluster.ask("get configmaps -o name") + "\n";
    (0..waits.len()).for_each(|number| assert_has(&stored, &format!("/w-{number}\n")));
    println!("{} writes, of which the slowest took {:?}", waits.len(), waits.iter().max().unwrap());
}

/// Two replicas under a disruption budget must answer throughout, at some node's port.
pub fn while_serving(cluster: &Node, nodes: u8, work: impl FnOnce()) {
    let (metadata, labels) = (json!({ "name": "web" }), json!({ "app": "web" }));
    let container = json!({
        "name": "web",
        "image": BUSYBOX,
        "command": ["sh", "-c", "echo hello >/index.html; httpd -f -h /"],
        "readinessProbe": { "tcpSocket": { "port": 80 }, "periodSeconds": 1 },
    });
    let pod = json!({ "containers": [container], "terminationGracePeriodSeconds": 3 });
    let template = json!({ "metadata": { "labels": labels }, "spec": pod });
    let selector = json!({ "matchLabels": labels });
    for (version, kind, spec) in [
        (
            "apps/v1",
            "Deployment",
            json!({ "replicas": 2, "selector": selector, "template": template }),
        ),
        ("policy/v1", "PodDisruptionBudget", json!({ "minAvailable": 1, "selector": selector })),
        (
            "v1",
            "Service",
            json!({ "type": "NodePort", "selector": labels, "ports": [{ "port": 80, "nodePort": 30080 }] }),
        ),
    ] {
        cluster.create(
            &json!({ "apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec }),
        );
    }
    let answers = |node: u8| {
        let (second, mut page) = (Duration::from_secs(1), String::new());
        let mut stream =
            TcpStream::connect_timeout(&([10, 0, 2, 15 + node], 30080).into(), second).ok()?;
        stream
            .set_read_timeout(Some(3 * second))
            .and(stream.write_all(b"GET / HTTP/1.0\r\n\r\n"))
            .ok()?;
        stream.read_to_string(&mut page).ok().filter(|_| page.contains("hello"))
    };
    let call = || {
        let from_outside =
            || (cluster.join_switch(), (0..nodes).any(|node| answers(node).is_some())).1;
        thread::scope(|scope| scope.spawn(from_outside).join().unwrap())
    };
    cluster.ask("wait --for=condition=Available deployment/web");
    cluster.eventually(|| call().then_some(()).ok_or("the Service does not answer".into()));
    let answered = during(|_| call(), work);
    assert_eq!(answered.iter().filter(|it| !**it).count(), 0, "of {} calls", answered.len());
}
